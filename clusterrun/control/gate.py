"""`python -m clusterrun.control.gate RUN_DIR`: the first command in the script of a run submitted with `--after`.

It exits with 0 once the earlier run has completed. It comes before `setup`, which may need what that run makes. If that
run has gone on in another job, this run goes back to the queue behind it, so as not to hold its nodes meanwhile.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import time
from pathlib import Path

from clusterrun.backends.errors import SchedulerError, Unreachable
from clusterrun.backends.own_commands import restore_commands
from clusterrun.backends.submission import queue_for, send
from clusterrun.control.following import follow
from clusterrun.control.lookup import find_job
from clusterrun.control.reconcile import current_statuses
from clusterrun.control.waiting import folder_of, why_in_vain
from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.state import State
from clusterrun.rules import lifecycle
from clusterrun.rules.diagnosis.slurm_log import OWN_LINE
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_environment

_ASK_AGAIN_SECONDS = 10
_MOST_READS = 12


def pass_gate(run: RunDir) -> int:
    """The exit status."""
    journal = Journal(run)
    status = journal.status()
    if status.waits_for is None:
        return 0
    restore_commands(run)
    awaited = folder_of(status.waits_for)
    earlier = _once_ended(awaited) if status.local else _once_ended_or_queued(awaited)
    with journal.locked():
        life = journal.status().life
        if life.is_over or life.cancel_requested:
            return 1
        if earlier.state is State.COMPLETED:
            journal.append(events.WaitOver(earlier.id))
            return 0
        if why := why_in_vain(earlier):
            journal.append(lifecycle.end_run(life, why))
            print(f"{OWN_LINE}The run can't start: {why.summary}.")
            return 1
    if (job_id := _queue_behind(earlier, journal)) is None:
        return 1
    print(f"{OWN_LINE}{earlier.id} goes on as job {earlier.slurm_job_id}. This run waits for it as job {job_id}.")
    return lifecycle.CONTINUES_ELSEWHERE


def _queue_behind(earlier: RunStatus, journal: Journal) -> str | None:
    """The new job's id, or None if the run was ended meanwhile. Sits out an outage of the controller."""
    while True:
        with contextlib.suppress(Unreachable), journal.locked():
            life = journal.status().life
            if life.is_over or life.cancel_requested:
                return None
            return send(journal, read_environment(journal.run), after=earlier.slurm_job_id)
        time.sleep(_ASK_AGAIN_SECONDS)


def _once_ended(run: RunDir) -> RunStatus:
    return collections.deque(follow(run), maxlen=1)[0]


def _once_ended_or_queued(run: RunDir) -> RunStatus:
    """Waits while the run is live with no job to depend on, as during an outage of the controller."""
    unreadable_in_a_row = 0
    while True:
        (status,) = current_statuses([run])
        is_unreadable = status.state is State.UNKNOWN and not status.folder_lost  # storage may come back
        unreadable_in_a_row = unreadable_in_a_row + 1 if is_unreadable else 0
        if 0 < unreadable_in_a_row < _MOST_READS:
            time.sleep(_ASK_AGAIN_SECONDS)
            continue
        if status.state not in (State.PENDING, State.RUNNING):
            return status
        with contextlib.suppress(SchedulerError):
            if (job := find_job(status, queue_for(status))) and not job.over:
                return status
        time.sleep(_ASK_AGAIN_SECONDS)


if __name__ == "__main__":
    try:
        sys.exit(pass_gate(RunDir(Path(sys.argv[1]))))
    except (OSError, SchedulerError, BadInput) as error:
        sys.exit(f"Can't wait for the run named by --after: {error}")
