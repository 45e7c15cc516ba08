"""Whether a tree of processes is visibly working."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

# Above what the probe's sampler, a polling loop with a sleep, or a "still waiting" line in the log costs.
_BUSY_CORES = 0.04
_BUSY_BYTES_PER_SECOND = 1024
_CLOCK_TICK_SECONDS = 0.01
_COMPILERS = re.compile(r"cc1|cicc|ptxas|nvcc|clang|hipcc|ninja|[gc]\+\+|gcc|ld\b")


@dataclass(frozen=True)
class _Usage:
    cpu_seconds: float
    io_bytes: int
    compiler: bool


class EffortMeter:
    """Counts the intervals in which the tree, or a compiler in it, was busy."""

    def __init__(self) -> None:
        self.busy_ticks = 0
        self.compiler_ticks = 0
        self._before: dict[psutil.Process, _Usage] | None = None
        self._measured_at = 0.0

    def rest(self) -> None:
        """Stop measuring, while the rank makes progress."""
        self._before = None

    def measure(self, processes: Iterable[psutil.Process]) -> None:
        now = time.monotonic()
        usage = {}
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                usage[process] = _usage(process)
        if self._before is not None:
            seconds = now - self._measured_at
            nothing = _Usage(0, 0, False)
            pairs = [(self._before.get(process, nothing), after) for process, after in usage.items()]
            cpu = sum(after.cpu_seconds - before.cpu_seconds for before, after in pairs)
            compiling = sum(after.cpu_seconds - before.cpu_seconds for before, after in pairs if after.compiler)
            io = sum(after.io_bytes - before.io_bytes for before, after in pairs)
            # Processor time comes in ticks, so an idle process shows one now and then, for user and system each.
            least = max(_BUSY_CORES * seconds, 2.5 * _CLOCK_TICK_SECONDS)
            if cpu > least or io > _BUSY_BYTES_PER_SECOND * seconds:
                self.busy_ticks += 1
            if compiling > least:
                self.compiler_ticks += 1
        self._before = usage
        self._measured_at = now


def _usage(process: psutil.Process) -> _Usage:
    with process.oneshot():
        times = process.cpu_times()
        io_bytes = 0
        with contextlib.suppress(AttributeError, psutil.AccessDenied):  # not on every system
            io = process.io_counters()
            io_bytes = io.read_chars + io.write_chars + io.read_bytes  # the last for mapped files
        return _Usage(
            times.user + times.system + times.children_user + times.children_system,
            io_bytes,
            bool(_COMPILERS.match(process.name())) or any("compile_worker" in word for word in process.cmdline()),
        )
