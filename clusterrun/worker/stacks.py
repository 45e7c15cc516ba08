"""The stack of a process that no sampler can tell: it holds the GIL, is stopped, has crashed, or has no probe."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from clusterrun.probe.stacks.frames import Frame

_PATIENCE_SECONDS = 3


def from_py_spy(pid: int) -> list[Frame]:
    """The main thread's stack, read from outside. Empty where ptrace is not allowed."""
    program = shutil.which("py-spy", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not program:
        return []
    command = [program, "dump", "--nonblocking", "--full-filenames", "--json", "--pid", str(pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS).stdout)
        stacks = [
            [(f["filename"], f["line"], f["name"].rpartition(".")[2]) for f in thread["frames"]] for thread in threads
        ]
    except (OSError, ValueError, KeyError, TypeError, subprocess.TimeoutExpired):
        return []
    return _main_thread(stacks)


def from_faulthandler(pid: int, signal_number: int, dump: Path) -> list[Frame]:
    """The main thread's stack, which the process writes to `dump` when it gets the signal."""
    try:
        dump.write_bytes(b"")
        os.kill(pid, signal_number)
        text = ""
        give_up = time.monotonic() + _PATIENCE_SECONDS / 3
        while time.monotonic() < give_up:
            time.sleep(0.02)
            before = text
            text = dump.read_text(errors="replace")
            if text and text == before:
                break
    except OSError:
        return []
    return _parse_dump(text)


def at_crash(dump: Path) -> list[Frame]:
    """The main thread's stack, which the process has written to `dump` if a fatal signal ended it."""
    try:
        _, crashed, text = dump.read_text(errors="replace").partition("Fatal Python error")
    except OSError:
        return []
    return _parse_dump(text) if crashed else []


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for the signal, so that sending it does no harm."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("SigCgt:"):
                return number > 0 and bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return number == signal.SIGURG  # which is ignored by default


def _parse_dump(text: str) -> list[Frame]:
    frame = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
    return _main_thread([[(f, int(n), name) for f, n, name in frame.findall(thread)] for thread in text.split("\n\n")])


def _main_thread(stacks: list[list[Frame]]) -> list[Frame]:
    """The main thread's stack among `stacks`. Other threads begin in `threading`, or in the probe."""
    mains = [s for s in stacks if s and not s[-1][0].endswith(("threading.py", "probe/side_threads.py"))]
    return max(mains, key=len, default=[])
