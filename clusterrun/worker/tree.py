"""Find and end a program's processes, including those that left its process group or lost their parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from clusterrun.probe.slot import channel_of

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STAT_BYTES = 512  # past the longest name
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def adopt_orphans() -> None:
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def children(pid: int) -> list[psutil.Process]:
    return _processes(_children_by_parent().get(pid, []))


def descendants(pid: int) -> list[psutil.Process]:
    """Parents come before their children."""
    children_by_parent = _children_by_parent()
    found = children_by_parent.pop(pid, [])
    for child in found:  # runs on as `found` grows
        found += children_by_parent.pop(child, [])
    return _processes(found)


def _children_by_parent() -> dict[int, list[int]]:
    """psutil's own `children` and `parents` give up at a process that we may not read, as under `hidepid=1`."""
    found: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError, IndexError):  # it is hidden, or has just ended
            found.setdefault(_parent_of(pid), []).append(pid)
    return found


def _parent_of(pid: int) -> int:
    """In a slow step, this is asked of every process on the node each second, and psutil takes three times as long."""
    if not psutil.LINUX:
        return psutil.Process(pid).ppid()
    descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    try:
        line = os.read(descriptor, _STAT_BYTES)
    finally:
        os.close(descriptor)
    after_the_name = line.rpartition(b")")[2]  # which may itself hold spaces and brackets
    return int(after_the_name.split(maxsplit=2)[1])


def _processes(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return [process for process in found if is_alive(process)]


def is_alive(process: psutil.Process) -> bool:
    try:
        # A zombie that still has threads has not yet let go of its memory, or of its GPU.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def marked(is_ours: Callable[[Path], bool]) -> list[psutil.Process]:
    """This user's processes that were started with one of our channels in their environment."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            channel = process.uids().real == os.getuid() and channel_of(process.environ())
            if channel and is_ours(Path(channel)) and process.pid != os.getpid():
                found.append(process)
    return found


def send(processes: Iterable[psutil.Process], *signals: signal.Signals) -> None:
    for process in processes:
        for number in signals:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)  # psutil makes sure that the id has not been reused


def kill(processes: Iterable[psutil.Process]) -> None:
    send(processes, signal.SIGKILL)
