"""Holds the last committed step, and saves it on request, from any thread.

A step is committed when it has made all its changes. From then until an optimizer next steps, the weights are those of
a finished step, even while the next forward or backward pass hangs. So a commit copies only the small things that may
change sooner, and a rescue can write the rest from where it lies.
"""

from __future__ import annotations

import mmap
import threading
from typing import Any

import torch

from clusterrun.probe import program
from clusterrun.training.checkpoint.folder import CheckpointFolder
from clusterrun.training.checkpoint.tracked_state import Snapshot, TrackedState
from clusterrun.training.devices import DeviceReader

_RESERVE_BYTES = 8 << 20


class NotRescuable(RuntimeError):
    """This rank does not hold the state of a finished step."""


class CommittedStep:
    def __init__(
        self, state: TrackedState, checkpoints: CheckpointFolder | None, device: torch.device, step: int
    ) -> None:
        self._state = state
        self._checkpoints = checkpoints
        self._reader = DeviceReader(device)
        # Held while saving, so that a hung rank that wakes up can't step its optimizer under the writer.
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._progress: dict[str, Any] = {}
        self.step = self._saved_step = self._gathered_step = step
        self.changing = False
        # Room for a rescue under a memory limit. It counts against the limit, but is never touched, so it uses none.
        self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)

    @property
    def saves(self) -> bool:
        """Whether there are checkpoints. With nothing tracked there are none: a fresh model would resume part-way."""
        return self._checkpoints is not None and bool(self._state.objects)

    @property
    def has_unsaved_steps(self) -> bool:
        return self.saves and self.step > self._saved_step

    def commit(self, step: int, progress: dict[str, Any]) -> None:
        with self._lock:
            rescuable = self.saves and not self._state.sharded_names
            self._snapshot = self._state.snapshot() if rescuable else None
            self._reader.mark()
            self.step = step
            self._progress = progress
            self.changing = False
            program.rescuable(step if rescuable else None)

    def begin_change(self) -> None:
        """Say that the weights are about to change, so that no rescue is possible until the next commit."""
        with self._lock:
            self._snapshot = None
            self.changing = True
            program.rescuable(None)

    def save(self, *, writes: bool) -> None:
        """Save at a step boundary that all ranks have agreed on. All call this, and one of them `writes`."""
        # Only the writer knows at once that its step is saved. The others must not begin a second gather without it.
        if not self.has_unsaved_steps or self._gathered_step == self.step:
            return
        gathered = self._gather() if self._state.sharded_names else None
        with self._lock:
            if writes and (snapshot := gathered or self._snapshot):
                self._write(snapshot)

    def _gather(self) -> Snapshot:
        """Collect sharded state from all ranks.

        The lock must not be held: on a rank whose shard has no state, torch steps the optimizer, to no effect, and that
        calls `begin_change`.
        """
        changing = self.changing
        with program.phase("gathering a checkpoint"):
            gathered = self._state.snapshot()
        self._reader.mark()
        self.changing = changing
        self._gathered_step = self.step
        return gathered

    def saved_elsewhere(self) -> None:
        self._saved_step = self.step

    def release_reserve(self) -> None:
        self._reserve.close()

    def rescue(self) -> None:
        """Save the last committed step without any other rank, or raise to say why that can't be done."""
        self.release_reserve()
        with self._lock:
            if not self.has_unsaved_steps:
                return
            if self._state.sharded_names:
                raise NotRescuable("the state is sharded, so no rank holds all of it")
            if self._snapshot is None:
                raise NotRescuable(f"the optimizer has begun step {self.step + 1}, which was not committed")
            self._write(self._snapshot)

    def _write(self, snapshot: Snapshot) -> None:
        def confirm() -> None:
            if not snapshot.is_intact():
                raise NotRescuable(f"the program has changed its parameters since step {self.step}")

        assert self._checkpoints is not None
        confirm()
        with program.saving(self.step), self._reader.reading():
            self._checkpoints.save(self.step, {"state": snapshot.contents(), "progress": self._progress}, confirm)
        self._saved_step = self.step
