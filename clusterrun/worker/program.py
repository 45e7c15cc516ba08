"""The user's command, as one task runs it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

from clusterrun.worker import tree

_UNKILLABLE_AFTER_SECONDS = 60  # a large process takes long to give back its memory
_RUNTIME_CLEAN_UP_SECONDS = 10  # Apptainer may have unpacked the image, and removes that at its exit
_CANNOT_EXECUTE = 127
_SHELLS = ("bash", "sh", "dash", "zsh")
_SIGNAL_SKEW_SECONDS = 1  # SLURM signals a task's processes one by one, so the worker may hear of it last


class Program:
    def __init__(self, log: int, channel: Path) -> None:
        """`log` is the descriptor for its output."""
        self._channel = channel
        self._kill_at: float | None = None
        self._doomed: set[psutil.Process] = set()
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None
        self._is_shell = False
        self._shell_died_at: float | None = None  # of SIGTERM
        self.is_signalled = False  # set by the worker, when SLURM has sent SIGTERM to the whole task
        self.exit_code: int | None = None
        self.survivors = 0
        self.ended = False

    def start(self, argv: list[str], env: dict[str, str], workdir: str) -> None:
        tree.adopt_orphans()
        try:
            self._process = subprocess.Popen(
                argv,
                env=env,
                cwd=workdir,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
                preexec_fn=tree.die_with_parent,
            )
        except OSError as error:
            self.say(f"cannot start {argv[0]}: {error}")
            self.exit_code = _CANNOT_EXECUTE

    def say(self, text: str) -> None:
        os.write(self._log, f"clusterrun: {text}\n".encode(errors="replace"))

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def log_size(self) -> int:
        """The program shares this descriptor's offset, so asking costs the file server nothing."""
        return os.lseek(self._log, 0, os.SEEK_CUR)

    def end(self, grace_seconds: float) -> None:
        """Ask every process to end, and have `poll` kill what is left after the grace."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace_seconds
            processes = self._processes()
            # `tee` ends when the program does. Without it, a program that prints while it saves would die of that.
            spared = self._of_the_runtime(processes) | {each for each in processes if _name_of(each.pid) == "tee"}
            tree.send(processes - spared, signal.SIGTERM, signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def poll(self) -> None:
        self._reap()
        if self._shell_died_at is not None and not self._program_outlives_its_shell(self._shell_died_at):
            self.exit_code = -signal.SIGTERM.value
        if self.exit_code is not None:
            self.end(grace_seconds=1)
        if self._kill_at is None:
            return
        left = self._processes()
        overdue = time.monotonic() - self._kill_at
        own = left - self._of_the_runtime(left)
        if overdue >= _RUNTIME_CLEAN_UP_SECONDS or (self.exit_code is not None and not own):
            tree.kill(left)
        elif overdue >= 0:
            tree.kill(own)
        if not left or overdue > _UNKILLABLE_AFTER_SECONDS:
            self._reap()
            if self._shell_died_at is not None:
                self.exit_code = -signal.SIGTERM.value
            self.survivors = len(left)
            self.ended = True

    def _program_outlives_its_shell(self, died_at: float) -> bool:
        """Under `bash run.sh` or `python train.py | tee`, a stop ends the shell at once, while the program may save."""
        now = time.monotonic()
        if self._kill_at is not None:
            has_time = now < self._kill_at
        else:
            has_time = self.is_signalled or now < died_at + _SIGNAL_SKEW_SECONDS
        return has_time and bool(self._processes())

    def _of_the_runtime(self, processes: set[psutil.Process]) -> set[psutil.Process]:
        """Those that hold up a container for the rest, and so end last. On the host there are none."""
        return set()

    def _processes(self) -> set[psutil.Process]:
        found = {*self._doomed, *tree.descendants(os.getpid())}
        if not any(map(tree.is_alive, found)):  # only Linux hands us the orphans
            found.update(tree.marked(lambda channel: channel == self._channel))
        self._doomed = set(filter(tree.is_alive, found))
        return self._doomed

    def _reap(self) -> None:
        if self._process and self._process.returncode is None:
            self._is_shell = _name_of(self._process.pid) in _SHELLS  # bash becomes the program, if that is all it runs
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if self._process and child[0] == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(child[1])
                    if self._is_shell and self._process.returncode == -signal.SIGTERM:
                        self._shell_died_at = time.monotonic()
                    else:
                        self.exit_code = self._process.returncode


def _name_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return ""
