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
from clusterrun.training.checkpoint.finite_state import FiniteState
from clusterrun.training.checkpoint.folder import CheckpointFolder
from clusterrun.training.checkpoint.tracked_state import Snapshot, TrackedState
from clusterrun.training.ddp.collectives import on_any_rank
from clusterrun.training.devices import DeviceReader
from clusterrun.training.notes import tell

_RESERVE_BYTES = 8 << 20


class NotRescuable(RuntimeError):
    """This rank does not hold the state of a finished step."""


class Diverged(NotRescuable):
    """Its weights are not finite."""


class CommittedStep:
    def __init__(
        self, state: TrackedState, checkpoints: CheckpointFolder | None, device: torch.device, step: int
    ) -> None:
        self._state = state
        self._checkpoints = checkpoints
        self.finite_state = FiniteState(state)
        self._told_of_divergence = False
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

    def save(self, *, writes: bool, is_last: bool = False) -> None:
        """Save at a step boundary that all ranks have agreed on. All call this, and one of them `writes`.

        After the last step the program may yet roll non-finite weights back, so those are left to the probe.
        """
        # Only the writer knows at once that its step is saved. The others must not begin a second gather without it.
        if not self.has_unsaved_steps or self._gathered_step == self.step:
            return
        gathered = self._gather() if self._state.sharded_names else None
        a_shard_diverged = gathered is not None and on_any_rank(self._has_diverged())
        with self._lock:
            snapshot = gathered or self._snapshot
            if not writes or snapshot is None:
                return
            if not (a_shard_diverged or self._has_diverged()):
                self._write(snapshot)
            elif not (is_last and program.supervised() and self._state.optimizers):
                self._set_aside(snapshot)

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
            if self._has_diverged():
                raise Diverged(f"the weights of step {self.step} are not finite")
            self._write(self._snapshot)

    def _has_diverged(self) -> bool:
        with self._reader.reading():
            return self.finite_state.has_diverged()

    def _set_aside(self, snapshot: Snapshot) -> None:
        """Write non-finite weights where no resume finds them, unless the job is one that stops for them."""
        assert self._checkpoints is not None
        program.saves_diverged_weights()
        if not self._told_of_divergence and not program.supervised():
            self._told_of_divergence = True
            newest = next((path.name for _, path in self._checkpoints.saved()), "the start")
            tell(f"The weights of step {self.step} are not finite. A resume will go on from {newest}.")
        with program.phase("saving"):
            self._write_to(self._checkpoints.for_diverged_weights(), snapshot)

    def _write(self, snapshot: Snapshot) -> None:
        assert self._checkpoints is not None
        with program.saving(self.step):
            self._write_to(self._checkpoints, snapshot)
        self._saved_step = self.step

    def _write_to(self, folder: CheckpointFolder, snapshot: Snapshot) -> None:
        def confirm() -> None:
            if not snapshot.is_intact():
                raise NotRescuable(f"the program has changed its parameters since step {self.step}")

        confirm()
        with self._reader.reading():
            folder.save(self.step, {"state": snapshot.contents(), "progress": self._progress}, confirm)
