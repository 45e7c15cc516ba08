"""The life of a run and of its attempts, as one state machine.

A run's state is never stored. It is what `advance` makes of the journal's events, one after another. Most events are
a `Move`, and `TRANSITIONS` says from which states each move is allowed and where it leads.

The supervisor and the commands race for the same run, from different machines. Both change it in one way only: they
take the journal's lock, read the `Life`, and append an event, which `check` must allow. That is what keeps three
promises. A run has at most one live attempt, since one starts only from ALLOCATED. A final state is final, since only
`resume` leads out of it. And a run that a person asked to cancel starts nothing new.

The events that end an attempt or a run are made at the bottom of this file, and nowhere else.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.causes import Cause, Remedy
from clusterrun.records.decisions import Complete, Decision, Stop
from clusterrun.records.events import Event
from clusterrun.records.phase import PhaseName
from clusterrun.records.state import State

# The exit status of a job whose run goes on in another. It is not 0, or a job that depends on it would start too early.
CONTINUES_ELSEWHERE = 75
MOST_FRUITLESS_ALLOCATIONS = 3  # in a row, where each ran out of time for a reason that may pass


class LifeState(enum.Enum):
    NEW = enum.auto()  # created or resumed; the queue has not heard of it
    SUBMITTING = enum.auto()  # `sbatch` is being called, and a job may or may not exist
    QUEUED = enum.auto()  # its job waits, or runs `setup`
    ALLOCATED = enum.auto()  # a supervisor holds it, and no attempt is open; `before`, `stage` and `after` run here
    TRAINING = enum.auto()  # an attempt is open
    DIAGNOSED = enum.auto()  # the attempt is being saved and ended or, under `via: none`, left alone
    LEAVING = enum.auto()  # the attempt has ended, and the next one needs a new allocation
    COMPLETED = enum.auto()
    FAILED = enum.auto()
    CANCELLED = enum.auto()


class Move(enum.Enum):
    SUBMIT = enum.auto()
    ENQUEUE = enum.auto()
    REQUEUE = enum.auto()
    ALLOCATE = enum.auto()
    START = enum.auto()
    DIAGNOSE = enum.auto()
    RECOVER = enum.auto()
    RELAUNCH = enum.auto()
    LEAVE = enum.auto()
    COMPLETE = enum.auto()
    FINISH = enum.auto()  # completes a run whose `after` lines followed its last attempt
    FAIL = enum.auto()
    CANCEL = enum.auto()
    RESUME = enum.auto()


_WAITING = frozenset({LifeState.NEW, LifeState.SUBMITTING, LifeState.QUEUED})
_IN_ATTEMPT = frozenset({LifeState.TRAINING, LifeState.DIAGNOSED})
_BETWEEN_ATTEMPTS = frozenset({LifeState.ALLOCATED, LifeState.LEAVING})
_LIVE = _WAITING | _IN_ATTEMPT | _BETWEEN_ATTEMPTS

# For each move: the states that allow it, and the state that it leads to.
TRANSITIONS: dict[Move, tuple[frozenset[LifeState], LifeState]] = {
    # A queued job submits another where it has started before the run that it waits for has ended.
    Move.SUBMIT: (_BETWEEN_ATTEMPTS | _WAITING, LifeState.SUBMITTING),
    Move.ENQUEUE: (frozenset({LifeState.SUBMITTING}), LifeState.QUEUED),
    Move.REQUEUE: (_BETWEEN_ATTEMPTS | {LifeState.SUBMITTING}, LifeState.QUEUED),
    # SLURM may requeue a job at any moment, so the next supervisor can find the run in any state between attempts.
    Move.ALLOCATE: (_BETWEEN_ATTEMPTS | {LifeState.SUBMITTING, LifeState.QUEUED}, LifeState.ALLOCATED),
    Move.START: (frozenset({LifeState.ALLOCATED}), LifeState.TRAINING),
    Move.DIAGNOSE: (_IN_ATTEMPT, LifeState.DIAGNOSED),
    Move.RECOVER: (frozenset({LifeState.DIAGNOSED}), LifeState.TRAINING),
    Move.RELAUNCH: (_IN_ATTEMPT, LifeState.ALLOCATED),
    Move.LEAVE: (_IN_ATTEMPT, LifeState.LEAVING),
    Move.COMPLETE: (_IN_ATTEMPT, LifeState.COMPLETED),
    Move.FINISH: (frozenset({LifeState.ALLOCATED}), LifeState.COMPLETED),
    Move.FAIL: (_LIVE, LifeState.FAILED),
    Move.CANCEL: (_LIVE, LifeState.CANCELLED),
    Move.RESUME: (frozenset({LifeState.FAILED, LifeState.CANCELLED}), LifeState.NEW),
}
_NOT_ONCE_CANCELLED = (Move.SUBMIT, Move.REQUEUE, Move.START)

_PLAIN_MOVES: dict[type[Event], Move] = {
    events.Submitting: Move.SUBMIT,
    events.Submitted: Move.ENQUEUE,
    events.Requeued: Move.REQUEUE,
    events.Allocated: Move.ALLOCATE,
    events.AttemptStarted: Move.START,
    events.Diagnosed: Move.DIAGNOSE,
    events.Recovered: Move.RECOVER,
    events.Resumed: Move.RESUME,
}


class NotAllowed(Exception):
    """The run's state does not allow this event."""


class Life(Struct, frozen=True):
    """A Struct, since most events make a new one, and a dataclass is slow to copy where thousands of runs are read."""

    state: LifeState = LifeState.NEW
    cancel_requested: bool = False  # by `clusterrun cancel`, which a live supervisor then carries out
    job_ids: tuple[str, ...] = ()
    holder: events.Allocated | None = None  # the last allocation to claim the run since it was submitted or resumed
    former_holders: tuple[events.Allocated, ...] = ()
    attempts: int = 0
    attempts_with_holder: int = 0
    holders_since_work: int = 0  # allocations since an attempt last started, `before` completed or the run was resumed
    prepared_by: events.Allocated | None = None  # the allocation in which `before` completed
    trained: bool = False  # an attempt has completed, so no other starts, even after `resume`

    @property
    def public_state(self) -> State:
        if self.state in _WAITING:
            return State.PENDING
        return State.RUNNING if self.state in _LIVE else State[self.state.name]

    @property
    def is_over(self) -> bool:
        return self.state not in _LIVE

    @property
    def in_attempt(self) -> bool:
        return self.state in _IN_ATTEMPT

    @property
    def is_supervised(self) -> bool:
        """Whether a supervisor had the run when the last event was written."""
        return self.state in _IN_ATTEMPT | _BETWEEN_ATTEMPTS


# Reading and writing


def move_of(event: Event) -> Move | None:
    """None for an event that leaves the state as it is."""
    match event:
        case events.AttemptEnded(after_follows=True):
            return Move.RELAUNCH
        case events.AttemptEnded(decision=Complete()):
            return Move.COMPLETE
        case events.AttemptEnded(decision=Stop(), diagnosis=Diagnosis(cause=Cause.CANCELLED)):
            return Move.CANCEL
        case events.AttemptEnded(decision=Stop()):
            return Move.FAIL
        case events.AttemptEnded():
            return Move.LEAVE if event.decision.through_the_queue else Move.RELAUNCH
        case events.Finished(state=State.COMPLETED):
            return Move.FINISH
        case events.Finished():
            return Move.CANCEL if event.state is State.CANCELLED else Move.FAIL
    return _PLAIN_MOVES.get(type(event))


def check(life: Life, event: Event) -> None:
    """Raises NotAllowed unless the event may be written now."""
    move = move_of(event)
    if move is None:
        return
    if life.state not in TRANSITIONS[move][0]:
        raise NotAllowed(f"a run that is {life.state.name} can't {move.name}")
    if life.cancel_requested and move in _NOT_ONCE_CANCELLED:
        raise NotAllowed(f"a run that is being cancelled can't {move.name}")
    if move is (Move.START if life.trained else Move.FINISH):
        raise NotAllowed(f"a run whose training has {'' if life.trained else 'not '}completed can't {move.name}")


def advance(life: Life, event: Event) -> Life:
    """The life after an event. It makes no check: what a journal holds has happened, whichever release wrote it."""
    if move := move_of(event):
        life = replace(life, state=TRANSITIONS[move][1])
    match event:
        case events.CancelRequested():
            return replace(life, cancel_requested=True)
        case events.Submitted():
            # `clusterrun run` can take a run up again in the very allocation that it ended in.
            former = tuple(holder for holder in life.former_holders if holder.job_id != event.job_id)
            return replace(life, job_ids=(*life.job_ids, event.job_id), former_holders=former)
        case events.Allocated():
            return replace(_change_holder(life, event), holders_since_work=life.holders_since_work + 1)
        case events.AttemptStarted():
            life = replace(life, attempts=life.attempts + 1, attempts_with_holder=life.attempts_with_holder + 1)
            return replace(life, holders_since_work=0)
        case events.AttemptEnded(decision=Complete()):
            return replace(life, trained=True)
        case events.PhaseEnded(name=PhaseName.BEFORE, failure=""):
            return replace(life, prepared_by=life.holder, holders_since_work=0)
        case events.Resumed():
            return replace(_change_holder(life, None), cancel_requested=False, holders_since_work=0)
    return life


def standing(history: Iterable[Event]) -> list[Event]:
    """The events that count. A refused `resume` leaves the run as it was before."""
    kept: list[Event] = []
    for event in history:
        if isinstance(event, events.ResumeRefused):
            while not isinstance(kept.pop(), events.Resumed):
                pass
        else:
            kept.append(event)
    return kept


def _change_holder(life: Life, holder: events.Allocated | None) -> Life:
    former = (*life.former_holders, life.holder) if life.holder else life.former_holders
    return replace(life, holder=holder, former_holders=former, attempts_with_holder=0)


# Who may supervise


class Claim(enum.Enum):
    """What a supervisor that has just started may do with the run."""

    NONE = enum.auto()  # the run has ended, or belongs to another job
    ADOPT = enum.auto()  # this is the job of a submission that was cut off before it could journal the id
    TAKE = enum.auto()
    RETURN = enum.auto()  # this allocation holds the run already: its supervisor has been restarted


def claim(life: Life, job_id: str, restarts: int) -> Claim:
    if _is_among(job_id, restarts, [life.holder]):
        return Claim.RETURN
    if life.is_over or life.state is LifeState.NEW or is_superseded(life, job_id, restarts):
        return Claim.NONE
    if life.state is LifeState.SUBMITTING:
        if job_id not in life.job_ids:
            return Claim.ADOPT
        if life.holder is None:
            return Claim.NONE  # a job from before `resume`
    return Claim.TAKE if life.job_ids[-1:] == (job_id,) else Claim.NONE


def is_superseded(life: Life, job_id: str, restarts: int) -> bool:
    """Whether an allocation has lost the run. Only a later event shows that, so a stale read of the journal can't."""
    return _is_among(job_id, restarts, life.former_holders)


def _is_among(job_id: str, restarts: int, holders: Sequence[events.Allocated | None]) -> bool:
    return any(holder and (holder.job_id, holder.restarts) == (job_id, restarts) for holder in holders)


# Endings


def cancellation(life: Life, schedulers_word: Diagnosis | None = None) -> Diagnosis | None:
    """Whether a person has cancelled the run: through clusterrun, or with `scancel`, as the scheduler tells."""
    if life.cancel_requested:
        return Diagnosis(Cause.CANCELLED, "the job was cancelled", evidence=("by `clusterrun cancel`",))
    if schedulers_word and schedulers_word.cause is Cause.CANCELLED:
        return schedulers_word
    return None


def can_outlast(life: Life, obstacle: Diagnosis, *, in_own_job: bool = False) -> bool:
    """Whether a new allocation may get past something that kept an attempt from starting in this one."""
    if obstacle.cause is Cause.TIME_LIMIT:
        if in_own_job and not life.former_holders:
            return True  # the script's earlier lines may have used up this one
        if obstacle.may_pass and life.holders_since_work < MOST_FRUITLESS_ALLOCATIONS:
            return True
        # An allocation that got nothing done was too short for what it began with, and the next would be too.
        return life.attempts_with_holder > 0 or (life.prepared_by is not None and life.prepared_by == life.holder)
    return obstacle.cause.traits.remedy in (Remedy.RESTART, Remedy.NEW_ALLOCATION, Remedy.EXCLUDE_NODE)


def end_attempt(
    life: Life, diagnosis: Diagnosis | None, outcome: Outcome, decision: Decision, *, has_after: bool = False
) -> Event:
    """With `has_after`, an attempt that completes does not yet complete the run."""
    after_follows = has_after and isinstance(decision, Complete)
    return events.AttemptEnded(life.attempts, diagnosis, outcome, decision, after_follows)


def complete_run() -> Event:
    """For a run whose training and `after` lines have both completed."""
    return events.Finished(State.COMPLETED, "")


def end_run(life: Life, why: Diagnosis, outcome: Outcome | None = None) -> Event:
    """The event that ends a run in any live state. `outcome` is that of the open attempt, if there is one."""
    why = cancellation(life) or why
    cancelled = why.cause is Cause.CANCELLED
    if life.in_attempt:
        reason = why.cause.traits.why_stop if cancelled else f"{why.summary}; `clusterrun resume` goes on"
        return end_attempt(life, why, outcome or Outcome(), Stop(reason))
    if cancelled:
        return events.Finished(State.CANCELLED, why.summary)
    return events.Finished(State.FAILED, "\n".join([why.summary, *why.evidence]), why.cause)
