"""Finds a run's status and its job, also where its folder is gone or has moved, or its journal can't be read."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from clusterrun.backends.base import Queue, QueuedJob
from clusterrun.backends.errors import Refused, Unreachable
from clusterrun.backends.slurm.clusters import configured_cluster, enclosing_cluster
from clusterrun.backends.slurm.queue import slurm_is_installed
from clusterrun.backends.submission import queue_for
from clusterrun.errors import BadInput
from clusterrun.records.state import State
from clusterrun.runs import registry
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir


class Queues:
    """The runs of one cluster share a queue, which asks the controller once."""

    def __init__(self) -> None:
        self._queues: dict[tuple[bool, str | None], Queue] = {}

    def of(self, status: RunStatus) -> Queue:
        cluster = None if status.cluster == self._home else status.cluster
        if (status.local, cluster) not in self._queues:
            self._queues[status.local, cluster] = queue_for(status)
        return self._queues[status.local, cluster]

    @functools.cached_property
    def _home(self) -> str | None:
        return enclosing_cluster() or configured_cluster()


def read_status(run: RunDir) -> RunStatus:
    """As last recorded. A run whose journal can't be had is `unknown`, so that it doesn't hide the others."""
    unknown = RunStatus(run.path, id=run.id or run.path.name, state=State.UNKNOWN)
    try:
        return Journal(run).status()
    except FileNotFoundError:
        return replace(unknown, folder_lost=True, reason=f"it has lost its folder, {run.path}")
    except (OSError, BadInput) as error:
        return replace(unknown, reason=str(error))


def find_job(status: RunStatus, queue: Queue) -> QueuedJob | None:
    """A job knows its run by the folder's path, so that of a run that was moved is found by the old one."""
    if not status.job_id:
        return None
    if status.in_own_job:  # which runs where its user chose
        return queue.job(status.job_id, RunDir(Path(status.own_job_workdir)))
    if job := queue.job(status.job_id, RunDir(status.run_dir)):
        return job
    submitted_from = registry.registered(status.id)
    return queue.job(status.job_id, submitted_from) if submitted_from else None


def with_lost_job(status: RunStatus, queues: Queues) -> RunStatus:
    """A run that has lost its folder, with the job that still runs for it. Without one, it was simply deleted."""
    for local in (True, False) if slurm_is_installed() else (True,):
        candidate = replace(status, local=local)
        try:
            jobs = [job for job in queues.of(candidate).jobs_of(RunDir(status.run_dir)) if not job.over]
        except Unreachable:
            return replace(status, reason=f"{status.reason}, and SLURM gives no answer about its job")
        except Refused:
            continue  # SLURM's commands are installed here, but there is no cluster
        if jobs:
            return replace(
                candidate,
                state=State.PENDING if all(job.waiting for job in jobs) else State.RUNNING,
                job_ids=[job.id for job in jobs],
                reason=f"{status.reason}, so nothing watches over it; put that back, or cancel the run",
            )
    return replace(status, deleted=True, reason=f"{status.reason}, and no job of it is to be found")
