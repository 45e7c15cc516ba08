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
_CANNOT_EXECUTE = 127


class Program:
    def __init__(self, argv: list[str], env: dict[str, str], workdir: str, log: Path, channel: Path) -> None:
        self._channel = channel
        self._kill_at: float | None = None
        self._doomed: set[psutil.Process] = set()
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._process: subprocess.Popen[bytes] | None = None
        self.exit_code: int | None = None
        self.survivors = 0
        self.ended = False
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
            os.write(self._log, f"clusterrun: cannot start {argv[0]}: {error}\n".encode(errors="replace"))
            self.exit_code = _CANNOT_EXECUTE

    @property
    def log_size(self) -> int:
        """The program shares this descriptor's offset, so asking costs the file server nothing."""
        return os.lseek(self._log, 0, os.SEEK_CUR)

    def end(self, grace_seconds: float) -> None:
        """Ask every process to end, and have `poll` kill what is left after the grace."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace_seconds
            tree.send(self._processes(), signal.SIGTERM, signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def poll(self) -> None:
        self._reap()
        if self.exit_code is not None:
            self.end(grace_seconds=1)
        if self._kill_at is None:
            return
        left = self._processes()
        overdue = time.monotonic() - self._kill_at
        if overdue >= 0:
            tree.kill(left)
        if not left or overdue > _UNKILLABLE_AFTER_SECONDS:
            self._reap()
            self.survivors = len(left)
            self.ended = True

    def _processes(self) -> set[psutil.Process]:
        found = {*self._doomed, *tree.descendants(os.getpid())}
        if not any(map(tree.is_alive, found)):  # only Linux hands us the orphans
            found.update(tree.marked(lambda channel: channel == self._channel))
        self._doomed = set(filter(tree.is_alive, found))
        return self._doomed

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if self._process and child[0] == self._process.pid:
                    self.exit_code = self._process.returncode = os.waitstatus_to_exitcode(child[1])
