"""How far an attempt got, whether that is further than before, and how much of its time was lost."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from clusterrun.probe.measurements import NONE
from clusterrun.records.attempt import Attempt, Outcome
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import Observations, Start
from clusterrun.rules.observing import observe

_COUNT_NOISE = 0.1  # the same program makes a few more steps in the same time on another day


def highest(positions: Iterable[int]) -> int | None:
    top = max(positions, default=NONE)
    return None if top == NONE else top


def measure(
    ranks: Sequence[Heartbeat],
    earlier: Sequence[Attempt],
    cause: Cause | None,
    *,
    start: Start,
    new_checkpoint: bool | None,
    seconds: float,
    startup_seconds: float,
    unsaved_seconds: float,
) -> Outcome:
    """`new_checkpoint` is what `resume.glob` shows, and None without one."""
    steps = max((rank.steps for rank in ranks), default=0)
    position = highest(rank.position for rank in ranks)
    observed = observe(ranks)
    if position is not None:
        further = position > max((attempt.outcome.position or 0 for attempt in earlier), default=0)
    elif start.started_over:
        further = steps > (1 + _COUNT_NOISE) * _old_mark(earlier)
    elif new_checkpoint is not None:
        further = new_checkpoint
    else:
        further = _seems_further(ranks, earlier, cause, start, observed, steps)

    lost_seconds = startup_seconds + unsaved_seconds if cause else 0.0
    if start.started_over:  # it has done again whatever the run had kept until then
        lost_seconds += sum(attempt.outcome.seconds - attempt.outcome.lost_seconds for attempt in earlier)
    return Outcome(
        steps=steps,
        position=position,
        resumed_position=highest(rank.resumed_position for rank in ranks),
        saved_position=highest(rank.saved_position for rank in ranks),
        further=further,
        accumulates=any(rank.accumulates for rank in ranks),
        survivors=sum({rank.task: rank.survivors for rank in ranks}.values()),
        seconds=round(seconds, 1),
        startup_seconds=round(startup_seconds, 1),
        lost_seconds=round(min(seconds, lost_seconds), 1),
        observed=observed,
    )


def _old_mark(earlier: Sequence[Attempt]) -> int:
    """The most steps that the run has had in a row, over attempts that resumed one another."""
    mark = 0
    in_a_row = 0
    for attempt in earlier:
        resumed = attempt.start.started_over is False
        in_a_row = attempt.outcome.steps + (in_a_row if resumed else 0)
        mark = max(mark, in_a_row)
    return mark


def _seems_further(
    ranks: Sequence[Heartbeat],
    earlier: Sequence[Attempt],
    cause: Cause | None,
    start: Start,
    observed: Observations,
    steps: int,
) -> bool:
    """For a program that keeps its position to itself."""
    if steps and any(rank.saves for rank in ranks) and (start.resumed_from or start.restored_unseen):
        return True
    if steps and start.restored_unseen:
        # Its checkpoints are out of sight. But if it began from new weights, the attempt before it had saved some.
        known_starts = [attempt.outcome.observed.first_step for attempt in earlier]
        return observed.first_step is not None and all(
            each is None or each.weights != observed.first_step.weights for each in known_starts
        )
    if cause is Cause.TIME_LIMIT and ranks and all(rank.beats_only or not rank.pid for rank in ranks):
        return True  # nothing is known, and it was not failing; max_attempts bounds it
    if steps and observed.checkpoints_saved and any(each.outcome.observed.trains_several_times for each in earlier):
        return True  # it may have gone on to its next stage
    return steps > (1 + _COUNT_NOISE) * max((attempt.outcome.steps for attempt in earlier), default=0)
