"""A program in a container, among the processes of its runtime."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

from clusterrun.rules.ranks import fatal_signal
from clusterrun.runs.live.orders import Container
from clusterrun.worker.container.starting import Lacking, Request, prepare
from clusterrun.worker.image_servers import serves_an_image
from clusterrun.worker.program import Program

_DID_NOT_START = 125  # as Docker has it
_TAIL_BYTES = 2048
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Contained(Program):
    def __init__(
        self, container: Container, request: Request, inherited: Mapping[str, str], log: int, channel: Path
    ) -> None:
        """`channel` is a private folder that the container sees too."""
        super().__init__(log, channel)
        self._runtime_name = container.runtime
        self._pid_file: Path | None = None
        self._inner_pid: int | None = None
        try:
            start = prepare(container, request, inherited, channel)
        except (Lacking, OSError) as error:
            self._fail(str(error))
            return
        self._pid_file = start.pid_file
        self.start(start.argv, start.env, request.workdir)

    @property
    def entered(self) -> bool:
        """Whether the runtime has done its part, and the command has begun."""
        if self._inner_pid is None and self._pid_file:
            with contextlib.suppress(OSError, ValueError):
                self._inner_pid = int(self._pid_file.read_text())
        return self._inner_pid is not None

    def _reap(self) -> None:
        was_running = self.exit_code is None
        super()._reap()
        if self.entered or not was_running or self.exit_code is None:
            return
        # A runtime that a signal ended, ours or SLURM's, has not failed.
        if self._kill_at is None and not fatal_signal(self.exit_code):
            self._fail(self._last_words() or f"{self._runtime_name} exited with status {self.exit_code}")

    def _last_words(self) -> str:
        """The last line that the runtime printed. Empty where the log can't be read back, as from a pipe."""
        try:
            tail = os.pread(self._log, _TAIL_BYTES, max(0, self.log_size - _TAIL_BYTES))
        except OSError:
            return ""
        lines = _COLOUR.sub("", tail.decode(errors="replace")).strip().splitlines()
        return f"{self._runtime_name} said: {' '.join(lines[-1].split())}" if lines else ""

    def _of_the_runtime(self, processes: set[psutil.Process]) -> set[psutil.Process]:
        """The image's servers, and what waits for the command. Those would pass a signal on, so that it came twice."""
        if not self.entered:
            return set()
        by_pid = {process.pid: process for process in processes}
        found = set(filter(serves_an_image, processes))
        with contextlib.suppress(psutil.Error):
            process = by_pid.get(self._inner_pid or 0)
            while process and (process := by_pid.get(process.ppid())):
                found.add(process)
        # Once the command has exited, what waited for it is taking the container down.
        return found | {process for process in processes if process.pid == self.pid != self._inner_pid}

    def _fail(self, why: str) -> None:
        self.say(f"the container did not start: {why}")
        self.exit_code = _DID_NOT_START
