"""How far an attempt got, and whether that is further than before."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from clusterrun.probe.measurements import NONE
from clusterrun.records.attempt import Attempt, Outcome
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat

_COUNT_NOISE = 0.1  # the same program makes a few more steps in the same time on another day


def highest(positions: Iterable[int]) -> int | None:
    top = max(positions, default=NONE)
    return None if top == NONE else top


def measure(
    ranks: Sequence[Heartbeat],
    earlier: Sequence[Attempt],
    cause: Cause | None,
    *,
    new_checkpoint: bool | None,
    seconds: float,
    startup_seconds: float,
    unsaved_seconds: float,
) -> Outcome:
    """`new_checkpoint` is what `resume.glob` shows, and None without one."""
    steps = max((rank.steps for rank in ranks), default=0)
    position = highest(rank.position for rank in ranks)
    if position is not None:
        further = position > max((attempt.outcome.position or 0 for attempt in earlier), default=0)
    elif new_checkpoint is not None:
        further = new_checkpoint
    else:
        further = _seems_further(ranks, earlier, cause, steps)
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
        lost_seconds=round(min(seconds, startup_seconds + unsaved_seconds), 1) if cause else 0.0,
    )


def _seems_further(ranks: Sequence[Heartbeat], earlier: Sequence[Attempt], cause: Cause | None, steps: int) -> bool:
    """For a program that keeps its position to itself."""
    if steps and any(rank.saves for rank in ranks) and any(rank.loads for rank in ranks):
        return True
    if cause is Cause.TIME_LIMIT and ranks and all(rank.beats_only or not rank.pid for rank in ranks):
        return True  # its checkpoints are out of our sight, and it was not failing; max_attempts bounds it
    return steps > (1 + _COUNT_NOISE) * max((attempt.outcome.steps for attempt in earlier), default=0)
