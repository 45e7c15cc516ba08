"""What to do about a diagnosis. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from clusterrun.records.attempt import Action, Attempt, Batch, Cause, Decision, Diagnosis, Outcome, Route

MEMORY = (Cause.OUT_OF_MEMORY, Cause.HOST_MEMORY, Cause.SHARED_MEMORY)
NOT_THE_RUNS_FAULT = (Cause.PREEMPTED, Cause.REQUEUED)
_HOPELESS = {
    Cause.ERROR: "a restart would meet the same error",
    Cause.RANK_MISMATCH: "the ranks would disagree again after a restart",
    Cause.STORAGE: "a restart would meet the same disk",
    Cause.CANCELLED: "cancelled",
}
_MOST_FALLBACKS = 2
_BAD_NODE = (Cause.HARDWARE, Cause.NODE_FAILURE)
_ALLOCATION_IS_OVER = (Cause.TIME_LIMIT, *NOT_THE_RUNS_FAULT, *_BAD_NODE)


@dataclass(frozen=True)
class Rules:
    """What the job file and the site allow."""

    via: str = "auto"
    on_hang: str = "shrink"
    max_retries: int = 3
    max_attempts: int = 100
    least_size: int = 1
    size_multiple: int = 1  # the world size, where the batch is global
    allow_effective_change: bool = True
    passes_size: bool = True  # the command has {batch_size}
    passes_accumulation: bool = False
    routes: Collection[Route] = tuple(Route)

    @property
    def command_accumulates(self) -> bool:
        """One that names neither value can only be reading both from the environment."""
        return self.passes_accumulation or not self.passes_size


@dataclass(frozen=True)
class Situation:
    diagnosis: Diagnosis
    outcome: Outcome
    batch: Batch
    earlier: Sequence[Attempt] = ()  # since the run was submitted or resumed
    allocation_serves: bool = True  # it is not ending, and has time left
    checkpoint: str = ""  # the one that the attempt was told to resume from
    has_older_checkpoint: bool = False


def decide(situation: Situation, rules: Rules) -> Decision:
    cause = situation.diagnosis.cause
    if cause in _HOPELESS:
        return Decision(Action.STOP, _HOPELESS[cause])
    if rules.via == "none":
        return Decision(Action.STOP, "recovery.via is none")
    remedy = _remedy(situation, rules)
    if remedy.action is Action.STOP:
        return remedy
    if len(situation.earlier) + 1 >= rules.max_attempts:
        return Decision(Action.STOP, f"the run has used its {rules.max_attempts} attempts (recovery.max_attempts)")
    if not remedy.batch and not remedy.skip_checkpoint and _out_of_retries(situation, rules):
        reason = f"{rules.max_retries} retries in a row got no further (recovery.max_retries)"
        return Decision(Action.STOP, reason)
    routes = _routes(situation, rules)
    if not routes:
        return Decision(Action.STOP, "it needs a new allocation, and there is no allowed way to get one")
    if routes[0] is Route.RELAUNCH and remedy.exclude:
        remedy = Decision(Action.RESTART, "restarting unchanged")
    return replace(remedy, routes=routes)


def shrink(batch: Batch, rules: Rules, *, accumulates: bool) -> Decision:
    if batch.size is None:
        return Decision(Action.STOP, "the job sets no batch.size, so there is nothing to shrink")
    if not accumulates and not rules.allow_effective_change:
        reason = "the program can't accumulate, and batch.allow_effective_change is false"
        return Decision(Action.STOP, reason)
    effective, multiple = batch.size * batch.accumulation, rules.size_multiple
    for size in range(batch.size // 2 // multiple * multiple, rules.least_size - 1, -multiple):
        if not accumulates:
            smaller = Batch(size, batch.accumulation)
            change = f"the effective batch changes from {effective} to {smaller.effective}"
            return Decision(
                Action.SHRINK, f"batch {batch} -> {smaller}; the program can't accumulate, so {change}", smaller
            )
        if effective % size == 0:
            smaller = Batch(size, effective // size)
            return Decision(Action.SHRINK, f"batch {batch} -> {smaller}; the effective batch stays the same", smaller)
    if batch.size // 2 < rules.least_size:
        return Decision(Action.STOP, f"shrinking {batch.size} would go below batch.min ({rules.least_size})")
    needs = [f"divides {effective}"] * accumulates + [f"is a multiple of {multiple} ranks"] * (multiple > 1)
    reason = f"no size from batch.min ({rules.least_size}) to {batch.size // 2} {' and '.join(needs)}"
    return Decision(Action.STOP, reason)


def _remedy(situation: Situation, rules: Rules) -> Decision:
    diagnosis = situation.diagnosis
    if diagnosis.cause in MEMORY or (diagnosis.cause is Cause.HANG and _hang_may_be_memory(situation, rules)):
        reads_batch = situation.outcome.accumulates
        decision = shrink(situation.batch, rules, accumulates=reads_batch or rules.command_accumulates)
        if decision.batch and not (reads_batch or rules.passes_size):
            unpassed = "CLUSTERRUN_BATCH_SIZE" + " and CLUSTERRUN_ACCUMULATION" * (not rules.passes_accumulation)
            return replace(decision, reason=f"{decision.reason}, provided that the program reads {unpassed}")
        if decision.action is Action.STOP and diagnosis.cause is Cause.HANG:
            return replace(decision, reason=f"{decision.reason}; recovery.on_hang=restart would retry instead")
        return decision
    if diagnosis.cause is Cause.BAD_CHECKPOINT:
        if not situation.has_older_checkpoint:
            return Decision(Action.STOP, "there is no older checkpoint to fall back to")
        if [attempt.cause for attempt in situation.earlier[-_MOST_FALLBACKS:]] == [diagnosis.cause] * _MOST_FALLBACKS:
            return Decision(
                Action.STOP, "one checkpoint after another fails, so the damaged file may be something else"
            )
        reason = "falling back to the checkpoint before it; the damaged one is left in place"
        return Decision(Action.RESTART, reason, skip_checkpoint=situation.checkpoint)
    if diagnosis.cause in _BAD_NODE and diagnosis.culprit_nodes:
        nodes = diagnosis.culprit_nodes
        return Decision(Action.EXCLUDE_NODE, f"restarting without {', '.join(nodes)}", exclude=nodes)
    return Decision(Action.RESTART, "restarting unchanged")


def _hang_may_be_memory(situation: Situation, rules: Rules) -> bool:
    if rules.on_hang != "shrink" or situation.batch.size is None or not situation.outcome.steps:
        return False
    # One guess is allowed. Once the run has got past it, a new hang must come back before it costs another halving.
    guessed = any(a.cause is Cause.HANG and a.action is Action.SHRINK for a in situation.earlier)
    return not guessed or not situation.outcome.further


def _out_of_retries(situation: Situation, rules: Rules) -> bool:
    cause, further = situation.diagnosis.cause, situation.outcome.further
    if cause in NOT_THE_RUNS_FAULT or (further and (cause is Cause.TIME_LIMIT or rules.max_retries)):
        return False
    earlier = [attempt for attempt in situation.earlier if attempt.cause not in NOT_THE_RUNS_FAULT]
    # Each attempt with the one before it, whose decision made it a plain retry or not; the latest first.
    pairs = zip([further, *(attempt.outcome.further for attempt in reversed(earlier))], reversed(earlier), strict=False)
    futile = itertools.takewhile(lambda pair: not pair[0] and not _changed_something(pair[1]), pairs)
    return sum(1 for _ in futile) >= rules.max_retries


def _changed_something(attempt: Attempt) -> bool:
    return bool(attempt.decision and (attempt.decision.batch or attempt.decision.skip_checkpoint))


def _routes(situation: Situation, rules: Rules) -> tuple[Route, ...]:
    cause, earlier = situation.diagnosis.cause, situation.earlier
    # A new job takes a list of nodes to avoid for certain; a requeued one may not.
    resubmit_first = rules.via == "resubmit" or (rules.via == "auto" and cause in _BAD_NODE)
    order = (Route.RESUBMIT, Route.REQUEUE) if resubmit_first else (Route.REQUEUE, Route.RESUBMIT)
    queue = tuple(route for route in order if route in rules.routes)
    can_relaunch = Route.RELAUNCH in rules.routes and situation.allocation_serves and not situation.outcome.survivors
    hung_again = cause is Cause.HANG and earlier and earlier[-1].cause is Cause.HANG and not situation.outcome.further
    wants_queue = rules.via != "auto" or cause in _ALLOCATION_IS_OVER or hung_again
    return (Route.RELAUNCH,) if can_relaunch and not (wants_queue and queue) else queue
