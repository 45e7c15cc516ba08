"""Where a rank's log lies, and where its last lines begin."""

from __future__ import annotations

import os
from pathlib import Path

from clusterrun.records.attempt import Attempt
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import last_heartbeats

_BLOCK_BYTES = 1 << 16


def rank_log(run: RunStatus, attempt: Attempt, rank: int) -> Path:
    """Ranks that a program makes itself share their node's log."""
    files = RunDir(run.run_dir).attempt(attempt.number)
    return files.log({each.rank: each.task for each in last_heartbeats(files)}.get(rank, rank))


def culprit(attempt: Attempt) -> int:
    return next(iter(attempt.diagnosis.culprit_ranks), 0) if attempt.diagnosis else 0


def start_of_last_lines(path: Path, lines: int) -> int:
    with path.open("rb") as log:
        end = log.seek(0, os.SEEK_END)
        if not lines:
            return end
        end -= 1  # a line break at the very end begins no line
        while end > 0:
            start = log.seek(max(0, end - _BLOCK_BYTES))
            block = log.read(end - start)
            if (found := block.count(b"\n")) >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1
            lines = lines - found
            end = start
    return 0
