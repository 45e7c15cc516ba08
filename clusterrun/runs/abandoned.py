"""Close an attempt whose supervisor did not live to do so."""

from __future__ import annotations

from clusterrun.records.attempt import Attempt, Cause, Outcome
from clusterrun.rules.progress import measure
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import last_heartbeats
from clusterrun.runs.live.progress import read_progress


def abandoned_outcome(status: RunStatus, attempt: Attempt, cause: Cause) -> Outcome:
    folder = RunDir(status.run_dir).attempt(attempt.number)
    progress = read_progress(folder)
    return measure(
        last_heartbeats(folder),
        status.attempts[:-1],
        cause,
        new_checkpoint=None,
        seconds=progress.seconds if progress else 0.0,
        startup_seconds=0.0,
        unsaved_seconds=progress.unsaved_seconds if progress else 0.0,
    )
