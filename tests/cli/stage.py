"""What the tests of views share: jobs for stepper.py, runs made of files alone, and a terminal."""

import fcntl
import os
import pty
import re
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import termios
import threading
from pathlib import Path

from clusterrun.runs import registry
from clusterrun.runs.files import append_line
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.progress import Progress, write_progress
from tests.support.waiting import until

STEPPER = Path(__file__).with_name("stepper.py")


def stepper(*arguments):
    return f"python {shlex.join(map(str, [STEPPER, *arguments]))}"


def hanging_job(*arguments, accumulates=True):
    """Hangs in attempt 1, and completes in attempt 2 at half the batch."""
    batch = " --batch-size {batch_size}" + " --accumulation {accumulation}" * accumulates
    command = stepper("--hang-at", 10, *arguments) + batch
    return {"command": command, "batch": {"size": 8}, "watchdog": {"step_timeout": "2s"}}


def paper_run(folder, run_id, *, job_id="7", ended=False, gpus=0, **progress):
    """A SLURM run in its first attempt, of which there is nothing but its files."""
    run = RunDir(folder / run_id)
    run.attempt(1).create()
    batch = {"size": 32, "accumulation": 1}
    events = [
        {"event": "created", "id": run_id, "name": "paper", "local": False, "gpus": gpus, "batch": batch},
        {"event": "submitted", "job_id": job_id},
        {"event": "allocated", "job_id": job_id, "restarts": 0, "log_offset": 0},
        {"event": "attempt_started", "number": 1, "batch": batch, "nodes": ["n1"], "checkpoint": ""},
    ]
    if ended:
        decision = {"action": None, "reason": "", "batch": None, "routes": []}
        events.append({"event": "attempt_ended", "number": 1, "diagnosis": None, "outcome": {}, "decision": decision})
    for second, event in enumerate(events):
        append_line(run.journal, {"time": 1.7e9 + second, **event})
    write_progress(run.attempt(1), Progress(**{"time": 1.7e9, "seconds": 100.0, **progress}), keep=True)
    registry.register(run_id, run)
    return run


def count_slurm_calls(folder, monkeypatch):
    """From here on each SLURM command is the real one, and leaves a line in the file that this returns."""
    calls, spies = folder / "calls", folder / "spies"
    calls.touch()
    spies.mkdir()
    for name in ("squeue", "sacct", "scontrol", "sinfo"):
        real = shlex.quote(shutil.which(name))
        (spies / name).write_text(f'#!/bin/sh\necho {name} >> {shlex.quote(str(calls))}\nexec {real} "$@"\n')
        (spies / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(spies), prepend=os.pathsep)
    return calls


def start_cli(user, *arguments, **options):
    argv = [sys.executable, "-m", "clusterrun", *map(str, arguments)]
    # A shell starts its background jobs with SIGINT ignored, and only a handled signal is reset for a child.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(argv, cwd=user.folder, **options)
    finally:
        signal.signal(signal.SIGINT, before)


class Terminal:
    """A command on a pseudo-terminal of 80 columns."""

    def __init__(self, user, *arguments, env=None):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 80, 0, 0))
        inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
        env = inherited | {"TERM": "xterm"} | (env or {})
        self.process = start_cli(user, *arguments, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self._bytes = b""
        self._reader = threading.Thread(target=self._read, args=(ours,), daemon=True)
        self._reader.start()

    def _read(self, descriptor):
        with os.fdopen(descriptor, "rb", buffering=0) as screen:
            try:
                while chunk := screen.read(4096):
                    self._bytes += chunk
            except OSError:  # how Linux says that the other side has closed
                return

    @property
    def raw(self):
        return self._bytes.decode(errors="replace")

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.raw).replace("\r\n", "\n").replace("\r", "\n")

    def expect(self, pattern):
        until(lambda: re.search(pattern, self.text) or self.process.poll() is not None)
        assert re.search(pattern, self.text), self.text

    def finish(self):
        status = self.process.wait(180)
        self._reader.join(30)
        return status
