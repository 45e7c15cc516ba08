"""Cancel a run from outside."""

from __future__ import annotations

import contextlib
import time

from clusterrun.backends.slurm.commands import SlurmError
from clusterrun.backends.slurm.job_log import ending
from clusterrun.backends.submission import queue_for
from clusterrun.control.following import follow
from clusterrun.control.reconcile import current_statuses, record_end
from clusterrun.records.attempt import Cause, State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan

_END_SECONDS = 120


def cancel(run: RunDir) -> RunStatus:
    """A live supervisor does it, after a checkpoint. Returns once the run has ended, or SLURM has been told to."""
    journal = Journal(run)
    with journal.locked():
        if journal.status().state.final:
            return journal.status()
        journal.append("cancel_requested")
    (status,) = current_statuses([run])
    if status.state is State.RUNNING:
        give_up = time.monotonic() + read_plan(run).job.checkpoint.timeout + _END_SECONDS
        for status in follow(run):
            if status.state is State.PENDING or time.monotonic() > give_up:
                break
    if not status.state.final:
        with journal.locked():
            status = journal.status()
            # Without an answer the job stays in the queue. When it starts, it finds the run cancelled and exits.
            with contextlib.suppress(SlurmError):
                queue = queue_for(status)
                if status.job_id and queue.job(status.job_id, run):  # the id alone may be another job's by now
                    queue.cancel(status.job_id)
            if not status.state.final:
                record_end(journal, status, ending(Cause.CANCELLED))
    return journal.status()
