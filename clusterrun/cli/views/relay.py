"""`clusterrun run`'s output: the program's on standard output, and the supervisor's on standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from clusterrun.records.attempt import Attempt
from clusterrun.records.phase import Phase
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir

_LONGEST_LINE_BYTES = 1 << 16


class Relay:
    """Passes on what a run's logs gain from now on. A line is held until it is whole, so that ranks don't mix."""

    def __init__(self, status: RunStatus) -> None:
        self._run = RunDir(status.run_dir)
        self._job_log = self._run.job_log(status.slurm_job_id)
        self._offsets = {self._job_log: self._job_log.stat().st_size if self._job_log.exists() else 0}
        self._attempts_done = len(status.attempts)
        self._phases_done = len(status.phases)

    def update(self, status: RunStatus) -> None:
        """What has ended comes first, and what still runs last, so that the supervisor's lines stand between them."""
        attempts = status.attempts[self._attempts_done :]
        phases = status.phases[self._phases_done :]
        parts: list[Attempt | Phase] = [*attempts, *phases]
        parts.sort(key=lambda part: part.started_at)

        for path in self._logs_of(part for part in parts if part.ended_at):
            self._copy(path, sys.stdout, to_the_end=True)
        self._copy(self._job_log, sys.stderr)
        for path in self._logs_of(part for part in parts if not part.ended_at):
            self._copy(path, sys.stdout)
        self._attempts_done += sum(bool(attempt.ended_at) for attempt in attempts)
        self._phases_done += sum(bool(phase.ended_at) for phase in phases)

    def _logs_of(self, parts: Iterable[Attempt | Phase]) -> Iterator[Path]:
        for part in parts:
            if isinstance(part, Phase):
                yield self._run.phase_log(part)
            else:
                yield from sorted(self._run.attempt(part.number).logs.glob("rank-*.log"))

    def _copy(self, path: Path, stream: TextIO, *, to_the_end: bool = False) -> None:
        # Neither a log that can't be read nor a reader that has gone, such as `head`, is a reason to stop.
        with contextlib.suppress(OSError), path.open("rb") as log:
            log.seek(self._offsets.get(path, 0))
            while block := log.read(_LONGEST_LINE_BYTES):
                whole = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1  # a progress bar ends its lines with \r
                is_unfinished = not whole and len(block) < _LONGEST_LINE_BYTES
                if is_unfinished and not to_the_end:
                    return
                text = block[:whole] or block
                self._offsets[path] = log.seek(self._offsets.get(path, 0) + len(text))
                stream.buffer.write(text + b"\n" * is_unfinished)
                stream.buffer.flush()
