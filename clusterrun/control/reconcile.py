"""Checks journals against the queue, since a job can end without its supervisor's having a say.

Every command that shows or changes a run comes through here first. If the journal says that the run is live and the
queue has no job for it, the command records the end itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from clusterrun.backends.base import Queue, QueuedJob
from clusterrun.backends.errors import SchedulerError
from clusterrun.backends.submission import holders_ending, unrecorded_job
from clusterrun.control.lookup import Queues, find_job, read_status, with_lost_job
from clusterrun.control.waiting import folder_of, why_in_vain
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.state import State
from clusterrun.rules import lifecycle
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.rules.diagnosis.slurm_log import OWN_LINE, job_ending
from clusterrun.rules.lifecycle import LifeState
from clusterrun.runs.abandoned import abandoned_outcome, order_to_end
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Busy, Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.orders import CANCEL_GRACE_SECONDS
from clusterrun.runs.live.supervisor_heartbeat import still_beating
from clusterrun.runs.logs import read_log

IN_SETUP = "in setup"
WAITING_FOR = "waiting for"
_SETUP_FAILED = f"{OWN_LINE}setup failed"  # as the script's template words it

# For a job whose log says nothing: most often, it never started.
_ENDINGS_BY_STATE = {
    "CANCELLED": job_ending(Cause.CANCELLED),
    "TIMEOUT": job_ending(Cause.TIME_LIMIT),
    "PREEMPTED": job_ending(Cause.PREEMPTED),
    "OUT_OF_MEMORY": job_ending(Cause.HOST_MEMORY),
    "BOOT_FAIL": Diagnosis(Cause.NODE_FAILURE, "a node failed to boot"),
    "DEADLINE": Diagnosis(Cause.TIME_LIMIT, "the job could not end before its --deadline"),
}


def current_statuses(runs: Iterable[RunDir]) -> list[RunStatus]:
    """With at most one call to each cluster."""
    return _checked_against_the_queue([read_status(run) for run in runs])


def each_current_status(runs: Iterable[RunDir]) -> Iterator[RunStatus]:
    """Like `current_statuses`, but in no order: a run that has ended is handed on at once, and need not be kept."""
    unsettled = []
    for status in map(read_status, runs):
        if status.state.final:
            yield status
        else:
            unsettled.append(status)
    yield from _checked_against_the_queue(unsettled)


def _checked_against_the_queue(statuses: Sequence[RunStatus]) -> list[RunStatus]:
    """Every journal is read before this: a queue that was read earlier would lack a job that was just submitted."""
    queues = Queues()
    # A queue can be wrong, as seen from a container or under another path. Ending a live run would kill its program.
    alive = still_beating([RunDir(each.run_dir) for each in statuses if _is_supervised_but_unlisted(each, queues)])
    current = []
    for status in statuses:
        if status.folder_lost:
            status = with_lost_job(status, queues)
        elif RunDir(status.run_dir) in alive:
            status = replace(status, reason="as last recorded; its supervisor lives, but its job is not seen from here")
        elif status.state in (State.PENDING, State.RUNNING):
            status = _reconcile(status, queues.of(status))
        current.append(status)
    return current


def record_end(journal: Journal, status: RunStatus, why: Diagnosis) -> None:
    """End a run that has no supervisor, or one that doesn't answer. The caller holds its lock."""
    journal.append(lifecycle.end_run(status.life, why, abandoned_outcome(status, why.cause)))
    order_to_end(status, grace_seconds=CANCEL_GRACE_SECONDS)


def _is_supervised_but_unlisted(status: RunStatus, queues: Queues) -> bool:
    with contextlib.suppress(SchedulerError):
        if status.life.is_supervised and RunDir(status.run_dir).is_own():
            return find_job(status, queues.of(status)) is None
    return False


def _reconcile(status: RunStatus, queue: Queue) -> RunStatus:
    journal = Journal(RunDir(status.run_dir))
    if not journal.run.is_own():  # its job is not among ours, which must not pass for its end
        return replace(status, reason="as last recorded; the run is another user's")
    try:
        job = find_job(status, queue)
        adopted = unrecorded_job(status, queue)
    except SchedulerError as error:
        return replace(status, reason=f"as last recorded; {' '.join(str(error).split())}")
    if job and not job.over:
        if status.waits_for and _end_if_waiting_in_vain(journal, status, status.waits_for, job, queue):
            return read_status(journal.run)
        return _with_live_job(status, job)

    # Whoever has the lock is changing the run just now, and knows better.
    with contextlib.suppress(Busy, OSError), journal.locked(timeout=0):
        unchanged = len(journal.status().history) == len(status.history)
        if unchanged and adopted:
            journal.append(events.Submitted(adopted))
        elif unchanged:
            record_end(journal, status, _why_gone(status, job, queue))
    return read_status(journal.run)


def _end_if_waiting_in_vain(
    journal: Journal, status: RunStatus, awaited: events.WaitsFor, job: QueuedJob, queue: Queue
) -> bool:
    """The job's own gate would end the run too, but only after the wait for nodes."""
    earlier = read_status(folder_of(awaited))
    why = why_in_vain(earlier) if earlier.state.final else None
    if why is None:
        return False
    with contextlib.suppress(Busy, OSError, SchedulerError), journal.locked(timeout=0):
        if len(journal.status().history) == len(status.history):
            record_end(journal, status, why)
            queue.cancel(job.id)
    return True


def _with_live_job(status: RunStatus, job: QueuedJob) -> RunStatus:
    """What the queue knows and the journal doesn't."""
    if job.workdir not in ("", status.own_job_workdir or str(status.run_dir)):
        return replace(status, reason=f"its job looks for it in {job.workdir}; move it back, or cancel the run")
    if status.waits_for and (status.local or job.reason == "Dependency"):
        return replace(status, state=State.PENDING, reason=f"{WAITING_FOR} {status.waits_for.id}")
    if job.waiting:
        return replace(status, state=State.PENDING, reason=job.reason)
    if job.state != "RUNNING":
        return replace(status, reason=job.state.lower())
    if status.life.state is LifeState.QUEUED:
        return replace(status, state=State.RUNNING, reason=IN_SETUP)
    return status


def _why_gone(status: RunStatus, job: QueuedJob | None, queue: Queue) -> Diagnosis:
    """Why a run's job is over, though no supervisor has said so. `job` is None where the queue has forgotten it."""
    life = status.life
    if not status.job_id or life.state in (LifeState.NEW, LifeState.SUBMITTING):
        return Diagnosis(Cause.ERROR, "its submission was interrupted, and left no job")
    run = RunDir(status.run_dir)
    log = run.job_log(status.slurm_job_id)
    was_requeued = life.state is LifeState.QUEUED and life.holder is not None and life.holder.job_id == status.job_id
    if life.is_supervised:
        logged = holders_ending(status)
    elif was_requeued:
        logged = None  # the log tells of an allocation that has been dealt with
    else:
        logged = queue.why_ended(status.job_id, run, 0)

    if logged and logged.cause is not Cause.REQUEUED:
        return logged
    if job and job.state in _ENDINGS_BY_STATE:
        return _ENDINGS_BY_STATE[job.state]
    was_waiting = was_requeued or (life.is_supervised and logged is not None) or not log.exists()
    lines = read_log(log, Signatures()).last_lines.splitlines()
    setup_failed = any(line.startswith(_SETUP_FAILED) for line in lines[-2:])
    if job is None and was_waiting and not setup_failed:
        return Diagnosis(Cause.CANCELLED, "the job left the queue without starting")
    if not log.exists():
        return Diagnosis(Cause.ERROR, f"SLURM could not start the job. Can the nodes write to {status.run_dir}?")
    return why_script_ended(status, was_claimed=life.is_supervised and not setup_failed)


def why_script_ended(status: RunStatus, *, was_claimed: bool) -> Diagnosis:
    """For a script that ended by itself and left its run live. `was_claimed` says that its supervisor had started."""
    lines = read_log(RunDir(status.run_dir).job_log(status.slurm_job_id), Signatures()).last_lines.splitlines()
    if was_claimed:
        last_words = tuple(line for line in lines[-3:] if not line.startswith(OWN_LINE))
        return Diagnosis(Cause.KILLED, "its supervisor died", evidence=last_words)
    return Diagnosis(Cause.ERROR, "the script ended before the supervisor started:", evidence=tuple(lines[-6:]))
