"""One process that has the probe in it, as its worker sees it."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from clusterrun.probe import slot as slots
from clusterrun.probe.activity import Activity, classify, format_stack
from clusterrun.worker import stacks

_SAMPLER_SILENT_SECONDS = 0.5
_SIGNAL_AFTER_SECONDS = 2  # a signal can cut a system call short, so it is the last resort
_OUTSIDE_STACK_SECONDS = 10


class Probed:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR)
        self.slot = slots.mapped(self._descriptor)
        self.alive = True
        self.process: psutil.Process | None = None
        # In a container with its own process ids, the slot's id means nothing here.
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.slot.pid)
            self.process = process if os.getpid() in (parent.pid for parent in process.parents()) else None
        self._sampled = -1, 0.0
        self._outside_stack_at = 0.0

    def refresh(self) -> None:
        """Note any new sample. If the process has died, keep a copy of its slot and remove its files."""
        if self.alive and not slots.owner_lives(self._descriptor):
            self.alive = False
            self.slot = slots.Slot.from_buffer_copy(self.slot)
            os.close(self._descriptor)
            for path in (self.path, self.dump):
                path.unlink(missing_ok=True)
        if self.slot.samples != self._sampled[0]:
            self._sampled = (self.slot.samples, time.monotonic())
            self._outside_stack_at = 0.0

    @property
    def dump(self) -> Path:
        return self.path.with_name(self.path.name + slots.STACK_DUMP_SUFFIX)

    @property
    def trains(self) -> bool:
        return bool(self.slot.progress or self.slot.world_size)

    @property
    def sampler_silent(self) -> bool:
        return time.monotonic() - self._sampled[1] > _SAMPLER_SILENT_SECONDS

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(self.process and self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
        return False

    def sample_from_outside(self, *, stopped: bool) -> None:
        """Write the activity and the stack in place of a sampler that can't run. Its next sample overwrites them."""
        if not self.process or time.monotonic() < self._outside_stack_at:
            return
        stack = stacks.from_py_spy(self.process.pid)
        # Only while the probe's handler is still there: an interpreter that is shutting down has removed it.
        if not stack and not stopped and _catches(self.process.pid, self.slot.dump_signal):
            if time.monotonic() - self._sampled[1] < _SIGNAL_AFTER_SECONDS:
                return
            stack = stacks.from_faulthandler(self.process.pid, self.slot.dump_signal, self.dump)
        self._outside_stack_at = time.monotonic() + _OUTSIDE_STACK_SECONDS
        if stack and self.slot.samples == self._sampled[0]:
            activity, call = classify(stack)
            if activity is Activity.OTHER and self.slot.inside_step:
                activity = Activity.STEP
            self.slot.write("activity", activity.value)
            self.slot.write("call", call)
            self.slot.write("stack", format_stack(stack))


def _catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for the signal, so that sending it does no harm."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("SigCgt:"):
                return number > 0 and bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return number == signal.SIGURG  # which is ignored by default
