"""The job's first process. It starts the supervisor, and starts it again if it is killed.

SLURM ends a job when its first process ends, so the supervisor can't be that process and come back. This one does
nothing but wait. It runs as a file of its own, with the standard library alone, so that it holds little memory and the
kernel's OOM killer has no reason to choose it.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

TRY_AGAIN = 70  # the exit status of a supervisor that has met an error of its own
MOST_DEATHS_IN_A_ROW = 5  # with no new attempt between them; attempts have their own bounds

_PARENT_VARIABLE = "CLUSTERRUN_RESTARTER"
_COMMAND_VARIABLE = "CLUSTERRUN_SUPERVISOR_COMMAND"


def started_this_process() -> bool:
    return os.environ.pop(_PARENT_VARIABLE, None) == str(os.getppid())


def replace_this_process(attempts_folder: Path) -> NoReturn:
    """Become the restarter of the command that this process was started with."""
    env = {**os.environ, _COMMAND_VARIABLE: json.dumps([sys.executable, *sys.orig_argv[1:]])}
    os.execve(sys.executable, [sys.executable, "-I", "-S", __file__, str(attempts_folder)], env)


class _Restarter:
    def __init__(self, command: list[str], attempts_folder: Path) -> None:
        self._command = command
        self._attempts_folder = attempts_folder
        self._supervisor: int | None = None
        self._told_to_end = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._pass_on)
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):  # from a `signal` directive, or a logout
            signal.signal(number, lambda *_: None)

    def run(self) -> int:
        """The job's exit status."""
        deaths = 0
        while True:
            attempts_before = self._count_attempts()
            status = self._run_supervisor()
            if status >= 0 and status != TRY_AGAIN:
                return status
            deaths = 1 if self._count_attempts() > attempts_before else deaths + 1
            if self._told_to_end or deaths == MOST_DEATHS_IN_A_ROW:
                return 1
            how = f"was killed by signal {-status}" if status < 0 else "failed"
            with contextlib.suppress(OSError):
                print(f"clusterrun: The supervisor {how}. Starting it again.", flush=True)
            time.sleep(deaths - 1)

    def _run_supervisor(self) -> int:
        env = {**os.environ, _PARENT_VARIABLE: str(os.getpid())}
        self._supervisor = os.posix_spawn(self._command[0], self._command, env)
        if self._told_to_end:
            os.kill(self._supervisor, signal.SIGTERM)
        while True:
            pid, status = os.wait()  # which also reaps what an earlier supervisor left
            if pid == self._supervisor:
                self._supervisor = None
                return os.waitstatus_to_exitcode(status)

    def _pass_on(self, number: int, _: object) -> None:
        self._told_to_end = True
        if self._supervisor:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._supervisor, number)

    def _count_attempts(self) -> int:
        try:
            return len(list(self._attempts_folder.iterdir()))
        except OSError:
            return 0


if __name__ == "__main__":
    sys.exit(_Restarter(json.loads(os.environ.pop(_COMMAND_VARIABLE)), Path(sys.argv[1])).run())
