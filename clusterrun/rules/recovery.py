"""What to do about a diagnosis.

`decide` takes the remedy that the table of causes gives, holds it against the job's bounds and against the attempts
before (`hindsight.py`), and chooses how the next attempt gets its nodes. The supervisor journals the decision, and then
carries it out.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from clusterrun.records.attempt import Attempt, Diagnosis, Outcome, Stage
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause, Remedy
from clusterrun.records.decisions import Decision, ExcludeNodes, Restart, Retry, Route, Shrink, Stop
from clusterrun.records.observations import ShrinkEffect, Start
from clusterrun.rules import hindsight
from clusterrun.rules.cutting import can_cut, cut

_MOST_FALLBACKS = 2
_UNCHANGED = Restart("restarting unchanged")


@dataclass(frozen=True)
class Policy:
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
        """Whether the command can accumulate. One with no placeholder is assumed to read the variables."""
        return self.passes_accumulation or not self.passes_size


@dataclass(frozen=True)
class Situation:
    """An attempt that has just failed, and what led up to it."""

    diagnosis: Diagnosis
    outcome: Outcome
    batch: Batch
    earlier: Sequence[Attempt] = ()  # since the run was submitted or resumed
    allocation_serves: bool = True  # it is not ending, and has time left
    checkpoint: str = ""  # the one that the attempt was told to resume from
    has_older_checkpoint: bool = False
    shrink_effect: ShrinkEffect | None = None  # what this attempt showed of the shrink before it
    start: Start = field(default_factory=Start)
    checkpoint_path: str = ""

    @property
    def attempt(self) -> Attempt:
        """In the form that the earlier ones have."""
        attempt = Attempt(len(self.earlier) + 1, None, self.batch, (), 0.0, self.checkpoint_path)
        return replace(attempt, diagnosis=self.diagnosis, outcome=self.outcome, start=self.start)


def decide(situation: Situation, policy: Policy) -> Retry | Stop:
    traits = situation.diagnosis.cause.traits
    if situation.diagnosis.stop_reason:
        return Stop(situation.diagnosis.stop_reason)
    if traits.remedy is Remedy.STOP and not situation.diagnosis.may_pass:
        return Stop(traits.why_stop)
    if policy.via == "none":
        return Stop("recovery.via is none")
    retry = _apply_remedy(situation, policy)
    if isinstance(retry, Stop):
        return retry
    if len(situation.earlier) + 1 >= policy.max_attempts:
        return Stop(f"the run has used its {policy.max_attempts} attempts (recovery.max_attempts)")
    if not _changes_something(retry) and _out_of_retries(situation, policy):
        return Stop(f"{policy.max_retries} retries in a row got no further (recovery.max_retries)")
    routes = choose_routes(situation, policy)
    if not routes:
        return Stop("it needs a new allocation, and there is no allowed way to get one")
    if isinstance(retry, ExcludeNodes) and routes[0] is Route.RELAUNCH:
        retry = _UNCHANGED  # within an allocation no node can be left out
    return replace(retry, routes=routes)


def shrink(batch: Batch, policy: Policy, *, accumulates: bool) -> Shrink | Stop:
    """About halve the batch, and raise the accumulation so that their product stays."""
    if batch.size is None:
        return Stop("the job sets no batch.size, so there is nothing to shrink")
    if not accumulates and not policy.allow_effective_change:
        return Stop("the program can't accumulate, and batch.allow_effective_change is false")
    effective = batch.size * batch.accumulation
    half = batch.size // 2
    multiple = policy.size_multiple
    for size in range(half - half % multiple, policy.least_size - 1, -multiple):
        if not accumulates:
            smaller = Batch(size, batch.accumulation)
            change = f"the effective batch changes from {effective} to {smaller.effective}"
            return Shrink(f"batch {batch} -> {smaller}; the program can't accumulate, so {change}", smaller)
        if effective % size == 0:
            smaller = Batch(size, effective // size)
            return Shrink(f"batch {batch} -> {smaller}, to keep the effective batch", smaller)
    if half < policy.least_size:
        return Stop(f"shrinking {batch.size} would go below batch.min ({policy.least_size})")
    needs = []
    if accumulates:
        needs.append(f"divides {effective}")
    if multiple > 1:
        needs.append(f"is a multiple of {multiple} ranks")
    return Stop(f"no size from batch.min ({policy.least_size}) to {half} {' and '.join(needs)}")


def choose_routes(situation: Situation, policy: Policy) -> tuple[Route, ...]:
    """The ways to the next attempt, best first. Empty where none is allowed."""
    remedy = situation.diagnosis.cause.traits.remedy
    # A new job is certain to avoid a list of nodes; a requeued one may start before the list is set.
    resubmit_first = policy.via == "resubmit" or (policy.via == "auto" and remedy is Remedy.EXCLUDE_NODE)
    order = (Route.RESUBMIT, Route.REQUEUE) if resubmit_first else (Route.REQUEUE, Route.RESUBMIT)
    queue_routes = tuple(route for route in order if route in policy.routes)

    needs_other_nodes = remedy in (Remedy.NEW_ALLOCATION, Remedy.EXCLUDE_NODE) or _hung_again(situation)
    if queue_routes and (policy.via != "auto" or needs_other_nodes):
        return queue_routes
    if Route.RELAUNCH in policy.routes and situation.allocation_serves and not situation.outcome.survivors:
        return (Route.RELAUNCH,)
    return queue_routes


def _apply_remedy(situation: Situation, policy: Policy) -> Retry | Stop:
    nodes = situation.diagnosis.culprit_nodes
    match situation.diagnosis.cause.traits.remedy:
        case Remedy.SHRINK:
            return _for_memory(situation, policy)
        case Remedy.SHRINK_ON_SUSPICION:
            return _for_a_hang(situation, policy)
        case Remedy.OLDER_CHECKPOINT:
            return _fall_back(situation)
        case Remedy.EXCLUDE_NODE if nodes:
            in_vain = hindsight.fault_follows_the_job(situation.attempt, situation.earlier)
            return in_vain or ExcludeNodes(f"restarting without {', '.join(nodes)}", nodes)
    return _UNCHANGED


def _for_memory(situation: Situation, policy: Policy) -> Retry | Stop:
    if lesson := hindsight.about_memory(situation.attempt, situation.earlier, policy.least_size):
        return lesson
    return replace(
        _shrink_for(situation, policy), advice=hindsight.same_step_again(situation.attempt, situation.earlier)
    )


def _for_a_hang(situation: Situation, policy: Policy) -> Retry | Stop:
    """A hang with no evidence may be an OOM that nobody saw. A shrink is tried on that guess, and tested."""
    outcome = situation.outcome
    # A guess that never reached the program has been taken back already.
    standing = [each for each in hindsight.guesses(situation.earlier) if each.batch != situation.batch]
    # In a program without torch's calls no OOM would have shown, so there the batch may just need to be smaller still.
    may_guess_again = not outcome.observed.ranks and not outcome.further
    has_guessed = any(each.cause is Cause.HANG and isinstance(each.decision, Shrink) for each in situation.earlier)
    if _hang_may_be_memory(situation, policy) and (may_guess_again or not has_guessed):
        decision = _shrink_for(situation, policy)
        if isinstance(decision, Shrink):
            return decision
        if standing:
            back = standing[0].batch
            reason = f"it hangs at every size, and {decision.reason}; {hindsight.back_to(back)}"
            return Stop(f"{reason}, and recovery.on_hang=restart would retry instead", batch=back)
    if standing and not hindsight.guess_has_held(standing[-1], [*situation.earlier, situation.attempt]):
        back = standing[0].batch
        return Restart(f"the shrink did not prevent a hang, so {hindsight.back_to(back)}", batch=back)
    return _UNCHANGED


def _shrink_for(situation: Situation, policy: Policy) -> Shrink | Stop:
    """A shrink that names its condition, where nothing shows that the new size will reach the program."""
    reads_the_batch = situation.outcome.accumulates  # Loop and the integrations say so
    effects = _shrink_effects(situation)
    seen = situation.outcome.observed
    size_had_no_effect = any(not effect.size_took for effect in effects)
    has_a_size_to_pass = situation.batch.size and (reads_the_batch or policy.passes_size) and not size_had_no_effect
    if can_cut(seen) and (situation.batch.parts > 1 or not has_a_size_to_pass):
        return cut(situation.batch, seen, 1 if situation.batch.size else policy.least_size)
    if seen.attachment and situation.batch.size is None:
        return Stop(f"its batches can't be cut, as {seen.attachment.obstacle}")
    if size_had_no_effect:
        return Stop("a smaller size has been seen not to reach the program")
    ignores_accumulation = any(effect.accumulation_ignored for effect in effects)
    accumulates = (reads_the_batch or policy.command_accumulates) and not ignores_accumulation
    decision = shrink(situation.batch, policy, accumulates=accumulates)
    if isinstance(decision, Stop) or reads_the_batch or policy.passes_size:
        return decision
    variables = "CLUSTERRUN_BATCH_SIZE"
    if not policy.passes_accumulation:
        variables += " and CLUSTERRUN_ACCUMULATION"
    return replace(decision, reason=f"{decision.reason}, provided that the program reads {variables}")


def _shrink_effects(situation: Situation) -> list[ShrinkEffect]:
    effects = [*(attempt.shrink_effect for attempt in situation.earlier), situation.shrink_effect]
    return [effect for effect in effects if effect]


def _fall_back(situation: Situation) -> Restart | Stop:
    if not situation.has_older_checkpoint:
        return Stop("there is no older checkpoint to fall back to")
    latest = situation.earlier[-_MOST_FALLBACKS:]
    if len(latest) == _MOST_FALLBACKS and all(attempt.cause is situation.diagnosis.cause for attempt in latest):
        return Stop("one checkpoint after another fails, so the damaged file may be something else")
    reason = "falling back to the checkpoint before it; the damaged one is left in place"
    return Restart(reason, skip_checkpoint=situation.checkpoint)


def _hang_may_be_memory(situation: Situation, policy: Policy) -> bool:
    outcome = situation.outcome
    if policy.on_hang != "shrink" or not outcome.steps or situation.diagnosis.stage is Stage.AFTER_TRAINING:
        return False
    size_has_effect = situation.batch.size and all(effect.size_took for effect in _shrink_effects(situation))
    return bool(size_has_effect or can_cut(outcome.observed))


def _hung_again(situation: Situation) -> bool:
    if situation.diagnosis.cause is not Cause.HANG or situation.outcome.further:
        return False
    return bool(situation.earlier) and situation.earlier[-1].cause is Cause.HANG


def _out_of_retries(situation: Situation, policy: Policy) -> bool:
    cause = situation.diagnosis.cause
    if not cause.traits.costs_a_retry:
        return False
    if situation.outcome.further:
        # Progress renews the retries, unless the job allows none. Going on after a time limit is no retry.
        return policy.max_retries == 0 and cause is not Cause.TIME_LIMIT
    return _futile_retries(situation.earlier) >= policy.max_retries


def _futile_retries(earlier: Sequence[Attempt]) -> int:
    """How many retries in a row, up to the attempt that has just failed, changed nothing and got no further."""
    count = 0
    for attempt in reversed(earlier):
        if attempt.cause and not attempt.cause.traits.costs_a_retry:
            continue
        if attempt.decision and _changes_something(attempt.decision):
            break
        count += 1  # the retry that followed this attempt
        if attempt.outcome.further:
            break
    return count


def _changes_something(decision: Decision) -> bool:
    return isinstance(decision, Shrink) or bool(decision.skip_checkpoint)
