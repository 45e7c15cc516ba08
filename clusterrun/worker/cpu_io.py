"""Whether a tree of processes is visibly working."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import psutil

# Above what the probe's sampler, a polling loop with a sleep, or a "still waiting" line in the log costs.
_BUSY_CORES = 0.04
_BUSY_BYTES_PER_SECOND = 1024
_SHELL_LOOP_BYTES_PER_SECOND = 32 * 1024  # each start of `sleep` reads a few KiB of its libraries
_TRANSFER_BYTES_PER_SECOND = 2**20
_COMPUTING_AFTER_TICKS = 3  # in a row. A logger's thread wakes now and then, and that is no computation.
_CLOCK_TICK_SECONDS = 0.01
_COMPILERS = re.compile(r"cc1|cicc|ptxas|nvcc|clang|hipcc|ninja|[gc]\+\+|gcc|ld\b")
# W&B's helpers read the machine's statistics every 15 s, also beside a program that hangs. An upload lasts longer.
_LOGGERS = re.compile(r"wandb-|gpu_stats$")


@dataclass(frozen=True)
class _Usage:
    cpu_seconds: float
    io_bytes: int
    compiler: bool
    spun_seconds: float = 0.0  # the part of `cpu_seconds` that is no work
    logger: bool = False
    read_bytes: int = 0  # the part of `io_bytes` that came through `read`


@dataclass(frozen=True)
class Spinner:
    """A process that waits for its GPU. That burns processor time, on the thread that waits and on NCCL's."""

    pid: int
    other_threads: Collection[int]  # the program's own, whose time still counts


class EffortMeter:
    """Counts the intervals in which the tree, or a compiler in it, was busy."""

    def __init__(self) -> None:
        self.busy_ticks = 0
        self.compiler_ticks = 0
        self.computing_ticks = 0
        self.transfer_ticks = 0
        self._active_in_a_row = 0
        self._logging_in_a_row = 0
        self._before: dict[psutil.Process, _Usage] | None = None
        self._spinner: Spinner | None = None
        self._measured_at = 0.0

    def rest(self) -> None:
        """Stop measuring, while the rank makes progress."""
        self._before = None
        self._active_in_a_row = 0
        self._logging_in_a_row = 0

    def measure(
        self,
        processes: Iterable[psutil.Process],
        spinner: Spinner | None = None,
        *,
        gpu_works: bool = False,
        may_be_a_shell: bool = False,
    ) -> None:
        """`gpu_works` says that a GPU is busy for a child, which need use no processor time meanwhile.

        With `may_be_a_shell`, a loop such as `until [ -e done ]; do sleep 1; done` is no work.
        """
        now = time.monotonic()
        usage = {}
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                usage[process] = _usage(process, spinner)
        if self._before is not None and spinner == self._spinner:
            nothing = _Usage(0, 0, False)
            pairs = [(self._before.get(process, nothing), after) for process, after in usage.items()]
            if may_be_a_shell:
                pairs = _without_light_reading(pairs, now - self._measured_at)
            self._count(pairs, now - self._measured_at, spins=bool(spinner), gpu_works=gpu_works)
        self._before = usage
        self._spinner = spinner
        self._measured_at = now

    def _count(self, pairs: list[tuple[_Usage, _Usage]], seconds: float, *, spins: bool, gpu_works: bool) -> None:
        of_loggers = [(before, after) for before, after in pairs if after.logger]
        self._logging_in_a_row = self._logging_in_a_row + 1 if _is_busy(of_loggers, seconds) else 0
        if self._logging_in_a_row < _COMPUTING_AFTER_TICKS:
            pairs = [(before, after) for before, after in pairs if not after.logger]
        compiling = sum(after.cpu_seconds - before.cpu_seconds for before, after in pairs if after.compiler)
        io = sum(after.io_bytes - before.io_bytes for before, after in pairs)
        is_busy = _is_busy(pairs, seconds) or gpu_works
        self._active_in_a_row = self._active_in_a_row + 1 if is_busy or spins else 0
        self.busy_ticks += is_busy
        self.compiler_ticks += compiling > _least_cpu_seconds(seconds)
        self.computing_ticks += self._active_in_a_row >= _COMPUTING_AFTER_TICKS
        self.transfer_ticks += io > _TRANSFER_BYTES_PER_SECOND * seconds


def _without_light_reading(pairs: list[tuple[_Usage, _Usage]], seconds: float) -> list[tuple[_Usage, _Usage]]:
    if sum(after.read_bytes - before.read_bytes for before, after in pairs) > _SHELL_LOOP_BYTES_PER_SECOND * seconds:
        return pairs
    return [(_without_reading(before), _without_reading(after)) for before, after in pairs]


def _without_reading(usage: _Usage) -> _Usage:
    return replace(usage, io_bytes=usage.io_bytes - usage.read_bytes)


def _is_busy(pairs: list[tuple[_Usage, _Usage]], seconds: float) -> bool:
    cpu = sum(after.cpu_seconds - before.cpu_seconds for before, after in pairs)
    spun = sum(after.spun_seconds - before.spun_seconds for before, after in pairs)
    io = sum(after.io_bytes - before.io_bytes for before, after in pairs)
    return cpu - spun > _least_cpu_seconds(seconds) or io > _BUSY_BYTES_PER_SECOND * seconds


def _least_cpu_seconds(seconds: float) -> float:
    # Processor time comes in ticks, so an idle process shows one now and then, for user and system each.
    return max(_BUSY_CORES * seconds, 2.5 * _CLOCK_TICK_SECONDS)


def _usage(process: psutil.Process, spinner: Spinner | None) -> _Usage:
    with process.oneshot():
        times = process.cpu_times()
        io_bytes = read_bytes = 0
        with contextlib.suppress(AttributeError, psutil.AccessDenied):  # not on every system
            io = process.io_counters()
            io_bytes = io.read_chars + io.write_chars + io.read_bytes  # the last for mapped files
            read_bytes = io.read_chars
        spun = 0.0
        if spinner and spinner.pid == process.pid:
            others = [thread for thread in process.threads() if thread.id in spinner.other_threads]
            spun = times.user + times.system - sum(thread.user_time + thread.system_time for thread in others)
        return _Usage(
            times.user + times.system + times.children_user + times.children_system,
            io_bytes,
            bool(_COMPILERS.match(process.name())) or any("compile_worker" in word for word in process.cmdline()),
            spun,
            logger=bool(_LOGGERS.match(process.name())),
            read_bytes=read_bytes,
        )
