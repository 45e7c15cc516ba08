"""Holds the last committed step, and saves it on request, from any thread.

A step is committed when it has made all its changes. From then until an optimizer next steps, the weights are those of
a finished step, even while the next forward or backward pass hangs. So a commit copies only the small things that may
change sooner, and a rescue can write the rest from where it lies.

`Loop` and the framework integrations each have a subclass, which knows what a snapshot holds and how it is written.
"""

from __future__ import annotations

import mmap
import threading
from typing import Callable, Generic, Protocol, TypeVar

import torch

from .. import program
from .devices import DeviceReader

RESCUE_SECONDS = 600.0  # the longest that an exception waits for its rescue

_RESERVE_BYTES = 8 << 20


class NotRescuable(RuntimeError):
    """This rank does not hold the state of a finished step."""


class Diverged(NotRescuable):
    """Its weights are not finite."""


class Snapshot(Protocol):
    def is_intact(self) -> bool:
        """Whether all that it only refers to is unchanged."""


SnapshotKind = TypeVar("SnapshotKind", bound=Snapshot)


class CommittedStep(Generic[SnapshotKind]):
    def __init__(self, device: torch.device, step: int) -> None:
        self.step = step
        self.changing = False
        self._reader = DeviceReader(device)
        # Held while saving, so that a hung rank that wakes up can't step its optimizer under the writer.
        self._lock = threading.Lock()
        self._snapshot: SnapshotKind | None = None
        # Room for a rescue under a memory limit. It counts against the limit, but is never touched, so it uses none.
        self._reserve = mmap.mmap(-1, _RESERVE_BYTES, flags=mmap.MAP_PRIVATE)

    def begin_change(self) -> None:
        """Say that the weights are about to change, so that no rescue is possible until the next commit."""
        with self._lock:
            self._snapshot = None
            self.changing = True
            program.rescuable(None)

    def release_reserve(self) -> None:
        self._reserve.close()

    def rescue(self) -> None:
        """Save the last committed step without any other rank, or raise to say why that can't be done."""
        self.release_reserve()
        self._save_alone()

    def _commit(self, step: int, take_snapshot: Callable[[], SnapshotKind | None]) -> None:
        with self._lock:
            self._snapshot = take_snapshot()
            self._reader.mark()
            self.step = step
            self.changing = False
            program.rescuable(None if self._snapshot is None else step)

    def _save_alone(self) -> None:
        with self._lock:
            if not self.has_unsaved_steps:
                return
            if self._obstacle:
                raise NotRescuable(self._obstacle)
            if self._snapshot is None:
                raise NotRescuable(f"the optimizer has begun step {self.step + 1}, which was not committed")
            if self._has_diverged():
                raise Diverged(f"the weights of step {self.step} are not finite")
            self._write(self._snapshot)

    def _has_diverged(self) -> bool:
        with self._reader.reading():
            return self._weights_have_diverged()

    def _confirm(self, snapshot: SnapshotKind) -> None:
        """For before a write, and again before it counts."""
        if not snapshot.is_intact():
            raise NotRescuable(f"the program has changed its parameters since step {self.step}")

    # What a subclass supplies

    @property
    def has_unsaved_steps(self) -> bool:
        raise NotImplementedError

    @property
    def _obstacle(self) -> str:
        """Why no rank can ever save alone. Empty if one can."""
        raise NotImplementedError

    def _weights_have_diverged(self) -> bool:
        raise NotImplementedError

    def _write(self, snapshot: SnapshotKind) -> None:
        raise NotImplementedError
