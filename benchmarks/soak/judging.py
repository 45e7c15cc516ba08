"""Holds what a run did against what is promised. Nothing here reads a file or a clock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.soak import faults, oddities
from benchmarks.soak.plan import Incident, Plan
from clusterrun.records import events
from clusterrun.records.attempt import Attempt
from clusterrun.records.causes import Cause
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import cautions

TOLERANCE = 1e-9
# The whole journal of a run to which nothing happens.
_UNEVENTFUL = (
    events.Created,
    events.Submitting,
    events.Submitted,
    events.Allocated,
    events.AttemptStarted,
    events.AttemptEnded,
)


@dataclass(frozen=True)
class Occurrence:
    """A rank's record that it has come to an incident."""

    number: int  # among the plan's faults, or its oddities
    rank: int
    pid: int
    attempt: int
    step: int


@dataclass(frozen=True)
class Seen:
    status: RunStatus
    occurrences: Sequence[Occurrence]
    weights: Sequence[float] | None  # None unless it completed
    warnings: Sequence[str] = ()  # at submission
    leftovers: Sequence[str] = ()


@dataclass
class Report:
    plan: Plan
    passed: list[Incident] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    difference: float = 0.0  # the largest, in a weight
    seconds: float = 0.0
    folder: Path | None = None  # where it was kept


def judge(plan: Plan, seen: Seen, undisturbed: Sequence[float]) -> Report:
    """An incident passes only if its run as a whole ended as it should."""
    report = Report(plan, problems=[*seen.leftovers, *(f"submit warned: {text}" for text in seen.warnings)])
    if seen.weights is None:
        report.problems.append(f"the run is {seen.status.state}: {seen.status.reason or 'it went silent'}")
    elif not any(oddities.KINDS[oddity.kind].changes_the_weights for oddity in plan.oddities):
        differences = [abs(ours - theirs) for ours, theirs in zip(seen.weights, undisturbed, strict=True)]
        report.difference = max(differences)
        if not all(difference <= TOLERANCE for difference in differences):  # which a NaN fails too
            report.problems.append(f"the weights differ by {report.difference:.1e}")
    report.problems += _unplanned_endings(plan, seen)
    if plan.oddities:
        report.problems += _false_warnings(plan, seen.status)
    elif seen.status.effective_batch_changed:
        report.problems.append("the effective batch changed")

    ended_well = not report.problems
    for number, incident in enumerate(plan.faults or plan.oddities):
        occurrences = [each for each in seen.occurrences if each.number == number]
        if sorted(each.rank for each in occurrences) != list(incident.ranks):
            problem = "it did not come as planned"
        elif plan.faults:
            problem = _misjudgement(incident, seen.status.attempts[occurrences[0].attempt - 1], plan.training.ranks)
        else:
            problem = None
        if problem:
            report.problems.append(f"{incident.kind} (ranks {list(incident.ranks)}, {incident.place}): {problem}")
        elif ended_well:
            report.passed.append(incident)
    return report


def _misjudgement(fault: Incident, attempt: Attempt, ranks: int) -> str | None:
    kind, diagnosis = faults.KINDS[fault.kind], attempt.diagnosis
    if diagnosis is None:
        return f"attempt {attempt.number} has no diagnosis"
    if diagnosis.cause is not kind.cause:
        return f"attempt {attempt.number} was put down to {diagnosis.cause}: {diagnosis.summary}"
    if kind.blames_its_rank and ranks > 1 and diagnosis.culprit_ranks != fault.ranks:
        return f"attempt {attempt.number} was blamed on ranks {list(diagnosis.culprit_ranks)}"
    return None


def _unplanned_endings(plan: Plan, seen: Seen) -> Iterator[str]:
    struck = {each.attempt for each in seen.occurrences} if plan.faults else set()
    # A real time limit also comes for an attempt that a busy machine has made slow.
    has_a_short_limit = any(fault.kind == "time limit" for fault in plan.faults)
    for attempt in seen.status.attempts:
        excused = attempt.number in struck or (has_a_short_limit and attempt.cause is Cause.TIME_LIMIT)
        if attempt.diagnosis and not excused:
            yield f"attempt {attempt.number} had no fault, and was ended: {attempt.cause}, {attempt.diagnosis.summary}"


def _false_warnings(plan: Plan, status: RunStatus) -> Iterator[str]:
    """All that may be said of a healthy run is how many OOMs it caught, and how many batches it skipped for them."""
    for event in status.history:
        if not isinstance(event, _UNEVENTFUL):
            yield f"the journal has {event.kind}: {getattr(event, 'text', '')}"
    for text in cautions(status):
        if not text.startswith("The program caught "):
            yield f"the views warn: {text}"
    kinds = [oddities.KINDS[oddity.kind] for oddity in plan.oddities for _ in oddity.ranks]
    true = sum(kind.is_an_oom for kind in kinds), sum(kind.skips_a_batch for kind in kinds)
    told = status.caught_ooms, status.lost_batches
    if told != true:
        yield f"the views tell of {told[0]} caught OOMs and {told[1]} skipped batches, not {true[0]} and {true[1]}"
