"""Send a run to its queue so that no crash leaves an orphan or a twin."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from clusterrun.backends.base import Queue
from clusterrun.backends.local.queue import LocalQueue
from clusterrun.backends.slurm.commands import SlurmError, Unreachable
from clusterrun.backends.slurm.queue import SlurmQueue
from clusterrun.backends.slurm.sbatch_input import target_cluster
from clusterrun.probe.slot import CHANNEL_VARIABLE
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal


def queue_for(status: RunStatus) -> Queue:
    return LocalQueue() if status.local else SlurmQueue(status.cluster)


def send(journal: Journal, env: Mapping[str, str], *, after: str | None = None) -> str:
    """Journal the intent, submit, and journal the job's id. Raises SlurmError."""
    with journal.locked():
        status = journal.status()
        job_id = unrecorded_job(journal, status, queue_for(status)) if status.submitting else None
        if job_id is None:
            cluster = None if status.local else target_cluster(env, journal.run.script.read_text(encoding="utf-8"))
            journal.append("submitting", cluster=cluster)
            own = {name: value for name, value in env.items() if name != CHANNEL_VARIABLE}  # a run may submit a run
            job_id = _submit(journal, own, after)
        journal.append("submitted", job_id=job_id)
        return job_id


def unrecorded_job(journal: Journal, status: RunStatus, queue: Queue) -> str | None:
    """The job that an interrupted submission made, if it made one."""
    return next((job.id for job in queue.jobs_of(journal.run) if job.id not in status.job_ids and not job.over), None)


def _submit(journal: Journal, env: Mapping[str, str], after: str | None) -> str:
    status = journal.status()
    excluded, readmitted, first_refusal = status.excluded_nodes, 0, None
    while True:
        try:
            job_id = queue_for(status).submit(journal.run, env, after=after, exclude=excluded[readmitted:])
            break
        except Unreachable:
            with contextlib.suppress(SlurmError):  # the request may have got through, and only its answer been lost
                if found := unrecorded_job(journal, status, queue_for(status)):
                    return found
            raise
        except SlurmError as refusal:
            if readmitted == len(excluded):
                raise
            # A suspect node is better than a job that can never start. The longest excluded has had most time to heal.
            readmitted, first_refusal = readmitted + 1, first_refusal or refusal
    for node in excluded[:readmitted]:
        journal.append("note", **readmission(node, first_refusal))
    return job_id


def readmission(node: str, refusal: SlurmError | None) -> dict[str, str]:
    text = f"SLURM refuses the job without {node}, so it may use that node again. ({refusal})"
    return {"text": text, "readmitted": node}
