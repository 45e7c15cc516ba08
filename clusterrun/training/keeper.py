"""Holds the last committed step, and saves it on request, from any thread."""

from __future__ import annotations

import mmap
import threading
from typing import Any

import torch

from clusterrun.probe import program

from .checkpoints import Checkpoints
from .devices import Readout
from .state import Snapshot, TrackedState

_RESERVE_BYTES = 8 << 20


class NotRescuable(RuntimeError):
    """This rank does not hold the state of a finished step."""


class Keeper:
    def __init__(self, state: TrackedState, checkpoints: Checkpoints | None, device: torch.device, step: int) -> None:
        self._state, self._checkpoints = state, checkpoints
        self._readout = Readout(device)
        # Held while saving, so that a hung rank that wakes up can't step its optimizer under the writer.
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._progress: dict[str, Any] = {}
        self.step = self._saved_step = self._gathered_step = step
        self.changing = False
        # Never touched, so it costs no memory; but it counts against a limit, and a rescue can give it back.
        self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)

    @property
    def saves(self) -> bool:
        """A position without weights would resume a fresh model part-way through."""
        return self._checkpoints is not None and bool(self._state.objects)

    @property
    def has_unsaved_steps(self) -> bool:
        return self.saves and self.step > self._saved_step

    def commit(self, step: int, progress: dict[str, Any]) -> None:
        with self._lock:
            rescuable = self.saves and not self._state.sharded_names
            self._snapshot = self._state.snapshot() if rescuable else None
            self._readout.mark()
            self.step, self._progress, self.changing = step, progress, False
            program.rescuable(step if rescuable else None)

    def begin_change(self) -> None:
        """The weights are about to leave the committed step."""
        with self._lock:
            self._snapshot, self.changing = None, True
            program.rescuable(None)

    def save(self, *, writes: bool) -> None:
        """At a step boundary that all ranks have agreed on."""
        # A gather is a collective, and only the writer knows at once that its step is saved.
        if not self.has_unsaved_steps or self._gathered_step == self.step:
            return
        gathered = self._gather() if self._state.sharded_names else None
        with self._lock:
            if writes and (snapshot := gathered or self._snapshot):
                self._write(snapshot)

    def _gather(self) -> Snapshot:
        """Without the lock: on a rank whose shard has no state, torch steps the optimizer, to no effect."""
        changing = self.changing
        with program.phase("gathering a checkpoint"):
            gathered = self._state.snapshot()
        self._readout.mark()
        self.changing, self._gathered_step = changing, self.step
        return gathered

    def saved_elsewhere(self) -> None:
        self._saved_step = self.step

    def release_reserve(self) -> None:
        self._reserve.close()

    def rescue(self) -> None:
        """Needs no other rank. Raises to say why the last committed step can't be saved."""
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
        with program.saving(self.step), self._readout.reading():
            self._checkpoints.save(self.step, {"state": snapshot.contents(), "progress": self._progress}, confirm)
        self._saved_step = self.step
