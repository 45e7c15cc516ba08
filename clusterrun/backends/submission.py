"""Sends a run to its queue so that no crash leaves an orphan or a twin."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from clusterrun.backends.base import Queue
from clusterrun.backends.errors import Refused, SchedulerError, with_second_try
from clusterrun.backends.local.queue import LocalQueue
from clusterrun.backends.slurm.queue import SlurmQueue
from clusterrun.backends.slurm.sbatch_input import target_cluster
from clusterrun.probe.slot import CHANNEL_VARIABLE
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.rules.lifecycle import LifeState
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.step_logs import own_jobs_ending


def queue_for(status: RunStatus) -> Queue:
    return LocalQueue() if status.local else SlurmQueue(status.cluster)


def send(journal: Journal, env: Mapping[str, str], *, after: str | None = None) -> str:
    """Journal the intent, submit, and journal the job's id. Raises SchedulerError."""
    with journal.locked():
        status = journal.status()
        job_id = unrecorded_job(status, queue_for(status))
        if job_id is None:
            cluster = None if status.local else target_cluster(env, journal.run.script.read_text(encoding="utf-8"))
            journal.append(events.Submitting(cluster))
            own_env = {name: value for name, value in env.items() if name != CHANNEL_VARIABLE}  # a run may submit a run
            job_id = _submit_avoiding_bad_nodes(journal, own_env, after)
        journal.append(events.Submitted(job_id))
        return job_id


def unrecorded_job(status: RunStatus, queue: Queue) -> str | None:
    """The job that an interrupted submission made, if it made one."""
    if status.life.state is not LifeState.SUBMITTING:
        return None
    jobs = queue.jobs_of(RunDir(status.run_dir))
    return next((job.id for job in jobs if job.id not in status.job_ids and not job.over), None)


def holders_ending(status: RunStatus) -> Diagnosis | None:
    """How the scheduler ended the last allocation that a supervisor ran in, as the job's log tells."""
    holder = status.life.holder
    if holder is None:
        return None
    logged = queue_for(status).why_ended(holder.job_id, RunDir(status.run_dir), holder.log_offset)
    return logged or own_jobs_ending(status)


def readmission(node: str, refusal: Refused) -> events.Note:
    return events.Note(f"SLURM refuses the job without {node}, so it may use that node again. ({refusal})", node)


def _submit_avoiding_bad_nodes(journal: Journal, env: Mapping[str, str], after: str | None) -> str:
    """A suspect node is better than a job that can never start, so excluded nodes are given back if SLURM insists."""
    status = journal.status()
    excluded = list(status.excluded_nodes)
    given_back: list[events.Note] = []
    refused_before = False
    try:
        while True:
            try:
                return _submit(status, env, after, excluded)
            except Refused as refusal:
                if not excluded:
                    given_back.clear()  # the nodes were not the reason
                    raise
                if refused_before:  # the first refusal may have been about something else
                    given_back.append(readmission(excluded.pop(0), refusal))  # the oldest has had most time to heal
                refused_before = not refused_before
    finally:
        for note in given_back:  # also where the answer was lost, as the job may exist
            journal.append(note)


def _submit(status: RunStatus, env: Mapping[str, str], after: str | None, exclude: Sequence[str]) -> str:
    try:
        return queue_for(status).submit(RunDir(status.run_dir), env, after=after, exclude=exclude)
    except SchedulerError:
        with contextlib.suppress(SchedulerError):  # the request may have got through, and only its answer been lost
            if found := with_second_try(lambda: unrecorded_job(status, queue_for(status))):
                return found
        raise
