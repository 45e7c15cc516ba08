"""How SLURM ended a job of the user's own.

SLURM tells that in the job's output, which is the user's file and not the run's. But it also tells each of the job's
steps, and their logs are in the run directory.
"""

from __future__ import annotations

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import ALLOCATION_ENDED
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.logs import logged_ending


def own_jobs_ending(status: RunStatus) -> Diagnosis | None:
    """For the run's last allocation. Never a cancellation: SLURM says "cancelled" of any step that is killed."""
    if not status.in_own_job:
        return None
    run = RunDir(status.run_dir)
    if status.open_phase:
        log = run.phase_log(status.open_phase)
    elif status.life.attempts_with_holder:
        log = run.attempt(len(status.attempts)).workers_log
    else:
        return None
    return logged_ending(log, 0, among=ALLOCATION_ENDED)
