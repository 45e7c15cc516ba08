"""Cancels a run from outside."""

from __future__ import annotations

import contextlib
import functools
import time
from dataclasses import replace

from clusterrun.backends.errors import SchedulerError, with_second_try
from clusterrun.backends.submission import queue_for, unrecorded_job
from clusterrun.control.following import follow
from clusterrun.control.lookup import find_job, read_status
from clusterrun.control.reconcile import current_statuses, record_end
from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.causes import Cause
from clusterrun.records.state import State
from clusterrun.rules.diagnosis.slurm_log import job_ending
from clusterrun.runs import registry
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan

_END_SECONDS = 120


def cancel(run: RunDir) -> RunStatus:
    """A live supervisor does it, after a checkpoint. Returns once the run has ended, or SLURM has been told to."""
    if read_status(run).folder_lost:
        return _cancel_lost(run)
    journal = Journal(run)
    with journal.locked():
        if (status := journal.status()).state.final:
            return status
        journal.append(events.CancelRequested())
    _wait_for_the_supervisor(run)
    with journal.locked():
        status = journal.status()
        if status.life.cancel_requested and not status.state.final:  # and not ended and resumed meanwhile
            # Without an answer the job stays in the queue. When it starts, it finds the run cancelled and exits.
            with contextlib.suppress(SchedulerError):
                with_second_try(lambda: _cancel_job(status))
            record_end(journal, status, job_ending(Cause.CANCELLED))
    return journal.status()


def _wait_for_the_supervisor(run: RunDir) -> None:
    """Returns at once where there is none, or where it can't see the request because the folder was moved."""
    (status,) = current_statuses([run])
    if not _is_heard(status):
        return
    give_up = time.monotonic() + read_plan(run).job.checkpoint.timeout + _END_SECONDS
    for status in follow(run):
        if (not status.state.final and not _is_heard(status)) or time.monotonic() > give_up:
            return


def _is_heard(status: RunStatus) -> bool:
    moved = registry.registered(status.id) not in (None, RunDir(status.run_dir))
    return status.state is State.RUNNING and status.life.is_supervised and not moved


def _cancel_job(status: RunStatus) -> None:
    queue = queue_for(status)
    job = find_job(status, queue)  # the id alone may be another job's by now
    # The user's own job may have more to do. One that is back in the queue is there for this run.
    if job and (job.waiting or not status.in_own_job):
        queue.cancel(job.id)
    if job_id := unrecorded_job(status, queue):
        queue.cancel(job_id)


def _cancel_lost(run: RunDir) -> RunStatus:
    """With no journal there is nothing to record, and only the job to end."""
    (status,) = current_statuses([run])
    if not status.job_ids:
        (status,) = current_statuses([run])  # one failed call decides nothing
    if not status.job_ids:
        raise BadInput(f"{status.id} was not cancelled: {status.reason}.")
    try:
        for job_id in status.job_ids:
            with_second_try(functools.partial(queue_for(status).cancel, job_id))
    except SchedulerError as error:
        raise BadInput(f"SLURM did not cancel job {job_id}:\n{error}") from error
    return replace(status, state=State.CANCELLED, reason="")
