"""Check journals against the queue, since a job can end without its supervisor's having a say."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from clusterrun.backends.base import Queue, QueuedJob
from clusterrun.backends.slurm.commands import SlurmError
from clusterrun.backends.slurm.job_log import OWN_LINE, ending, last_ending, logged_ending
from clusterrun.backends.submission import queue_for, unrecorded_job
from clusterrun.records.attempt import Action, Cause, Decision, Diagnosis, State
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.runs.abandoned import abandoned_outcome
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Busy, Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.logs import read_log

# For a job whose log says nothing: most often, it never started.
_ENDINGS_BY_STATE = {
    "CANCELLED": ending(Cause.CANCELLED),
    "TIMEOUT": ending(Cause.TIME_LIMIT),
    "PREEMPTED": ending(Cause.PREEMPTED),
    "OUT_OF_MEMORY": ending(Cause.HOST_MEMORY),
    "BOOT_FAIL": Diagnosis(Cause.NODE_FAILURE, "a node failed to boot"),
    "DEADLINE": Diagnosis(Cause.TIME_LIMIT, "the job could not end before its --deadline"),
}


def current_statuses(runs: Iterable[RunDir]) -> list[RunStatus]:
    """With at most one call to each cluster."""
    # Journals first: a queue that was read earlier would lack a job that has just been submitted.
    statuses = [Journal(run).status() for run in runs]
    return [s if s.state.final else _reconcile(s, queue) for s, queue in with_queues(statuses)]


def with_queues(statuses: Sequence[RunStatus]) -> list[tuple[RunStatus, Queue]]:
    """The runs of one cluster share a queue, which asks once."""
    queues = {(status.local, status.cluster): queue_for(status) for status in statuses}
    return [(status, queues[status.local, status.cluster]) for status in statuses]


def _reconcile(status: RunStatus, queue: Queue) -> RunStatus:
    journal = Journal(RunDir(status.run_dir))
    if not journal.run.is_own():  # its job is not among ours, which must not pass for its end
        status.reason = "as last recorded; the run is another user's"
        return status
    try:
        job = queue.job(status.job_id, journal.run) if status.job_id else None
        adopted = unrecorded_job(journal, status, queue) if status.submitting else None
    except SlurmError as error:
        status.reason = f"as last recorded; {' '.join(str(error).split())}"
        return status
    if job and not job.over:
        if job.waiting:
            status.state, status.reason = State.PENDING, job.reason
        elif job.state != "RUNNING":
            status.reason = job.state.lower()
        return status
    with contextlib.suppress(Busy, OSError), journal.locked(timeout=0):
        if len(journal.status().events) == len(status.events):
            if adopted:
                journal.append("submitted", job_id=adopted)
            else:
                record_end(journal, status, _why_gone(status, job))
    return journal.status()


def record_end(journal: Journal, status: RunStatus, why: Diagnosis) -> None:
    """End a run that has no supervisor. The caller holds its lock."""
    if attempt := status.open_attempt:
        cancelled = why.cause is Cause.CANCELLED
        journal.append(
            "attempt_ended",
            number=attempt.number,
            diagnosis=why,
            outcome=abandoned_outcome(status, attempt, why.cause),
            decision=Decision(Action.STOP, "cancelled" if cancelled else f"{why.summary}; `clusterrun resume` goes on"),
        )
    else:
        state = State.CANCELLED if why.cause is Cause.CANCELLED else State.FAILED
        journal.append("finished", state=state, reason="\n".join([why.summary, *why.evidence]))
    journal.run.environment.unlink(missing_ok=True)


def _why_gone(status: RunStatus, job: QueuedJob | None) -> Diagnosis:
    if status.cancel_requested:
        return ending(Cause.CANCELLED)
    if status.submitting or not status.job_id:
        return Diagnosis(Cause.ERROR, "its submission was interrupted, and left no job")
    log = RunDir(status.run_dir).job_log(status.slurm_job_id)
    ran_here = bool(status.allocation and status.allocation["job_id"] == status.job_id)
    supervised = ran_here and status.state is State.RUNNING
    logged = last_ending(status) if supervised else None if ran_here else logged_ending(log, 0)
    if logged and logged.cause is not Cause.REQUEUED:
        return logged
    if job and job.state in _ENDINGS_BY_STATE:
        return _ENDINGS_BY_STATE[job.state]
    if job is None and (not log.exists() or (ran_here and (logged or not supervised))):
        return Diagnosis(Cause.CANCELLED, "the job left the queue without starting")
    lines = read_log(log, Signatures()).last_lines.splitlines()
    if supervised:
        last_words = tuple(line for line in lines[-3:] if not line.startswith(OWN_LINE))
        return Diagnosis(Cause.KILLED, "its supervisor died", evidence=last_words)
    if not log.exists():
        return Diagnosis(Cause.ERROR, f"SLURM could not start the job. Can the nodes write to {status.run_dir}?")
    return Diagnosis(Cause.ERROR, "the script ended before the supervisor started:", evidence=tuple(lines[-6:]))
