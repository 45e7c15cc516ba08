"""One process that has the probe in it, as its worker sees it."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from pathlib import Path

import psutil

from clusterrun.probe import slot as slots
from clusterrun.probe.stacks.activity import Activity, classify
from clusterrun.probe.stacks.frames import Frame, format_stack
from clusterrun.worker import stacks, tree

_SAMPLER_SILENT_SECONDS = 0.5
_MOST_LOADER_WORKERS = 16
_FETCH_FILE = "torch/utils/data/_utils/fetch.py"
_SIGNAL_AFTER_SECONDS = 2  # a signal can cut a system call short, so it is the last resort
_OUTSIDE_STACK_SECONDS = 10


class Probed:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR)
        self.slot = slots.mapped(self._descriptor)
        self.alive = True
        # In a container with its own process ids, the slot's id means nothing here.
        self.process = next((each for each in tree.descendants(os.getpid()) if each.pid == self.slot.pid), None)
        self._sampled = -1, 0.0
        self._outside_stack_at = 0.0

    def refresh(self) -> None:
        """Note any new sample. If the process has died, keep a copy of its slot and remove its files."""
        if self.alive and not slots.owner_lives(self._descriptor):
            self.alive = False
            self.slot = slots.Slot.from_buffer_copy(self.slot)
            if crash := stacks.at_crash(self.dump):
                self.slot.write("exit_stack", format_stack(crash))
                self.slot.exit_progress_plus_one = self.slot.progress + 1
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

    def training_thread_runs(self) -> bool:
        """Whether it is on a processor or wants one. True where that can't be seen, as in a container."""
        with contextlib.suppress(psutil.Error):
            if self.process:
                return psutil.Process(self.slot.training_thread or self.process.pid).status() == psutil.STATUS_RUNNING
        return True

    def sample_from_outside(self, *, stopped: bool) -> None:
        """Write the activity and the stack in place of a sampler that can't run. Its next sample overwrites them."""
        if not self.process or time.monotonic() < self._outside_stack_at:
            return
        stack = stacks.from_py_spy(self.process.pid)
        # Only while the probe's handler is still there: an interpreter that is shutting down has removed it.
        if not stack and not stopped and stacks.catches(self.process.pid, self.slot.dump_signal):
            if time.monotonic() - self._sampled[1] < _SIGNAL_AFTER_SECONDS:
                return
            stack = stacks.from_faulthandler(self.process.pid, self.slot.dump_signal, self.dump)
        self._outside_stack_at = time.monotonic() + _OUTSIDE_STACK_SECONDS
        if stack and self.slot.samples == self._sampled[0]:
            activity, call = classify(stack)
            if activity is Activity.OTHER and self.slot.in_step:
                activity = Activity.STEP
            self.slot.write("activity", activity.value)
            self.slot.write("call", call)
            self.slot.write("stack", format_stack(stack))

    def stuck_loader_worker(self) -> list[Frame]:
        """The stack of a loader worker that is in the middle of a batch. A forked one has the probe's handler too."""
        number = self.slot.dump_signal
        for child in tree.children(self.process.pid)[:_MOST_LOADER_WORKERS] if self.process else []:
            if stacks.catches(child.pid, number):
                stack = stacks.from_faulthandler(child.pid, number, self.dump) or stacks.from_py_spy(child.pid)
                if any(file.endswith(_FETCH_FILE) for file, _, _ in stack):
                    # Below its loop, a forked worker still has the frames of its parent.
                    return list(itertools.takewhile(lambda frame: frame[2] != "_worker_loop", stack))
        return []
