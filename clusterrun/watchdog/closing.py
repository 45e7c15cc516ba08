"""Close an attempt whose supervisor did not live to do so."""

from __future__ import annotations

from clusterrun.runs.layout import RunDir
from clusterrun.runs.progress import read_progress
from clusterrun.runs.records import Cause, Diagnosis, Outcome
from clusterrun.runs.status import Attempt, RunStatus
from clusterrun.watchdog.endings import logged_ending
from clusterrun.watchdog.fleet import Fleet
from clusterrun.watchdog.outcome import measure


def last_ending(status: RunStatus) -> Diagnosis | None:
    """How SLURM ended the last allocation that a supervisor ran in."""
    if not status.allocation or status.local:
        return None
    return logged_ending(RunDir(status.run_dir).job_log(status.allocation["job_id"]), status.allocation["log_offset"])


def abandoned_outcome(status: RunStatus, attempt: Attempt, cause: Cause) -> Outcome:
    folder = RunDir(status.run_dir).attempt(attempt.number)
    progress = read_progress(folder)
    return measure(
        Fleet(folder, attempt.nodes, tasks_per_node=1).poll(),
        status.attempts[:-1],
        cause,
        new_checkpoint=None,
        seconds=progress.seconds if progress else 0.0,
        startup_seconds=0.0,
        unsaved_seconds=progress.unsaved_seconds if progress else 0.0,
    )
