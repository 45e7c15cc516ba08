"""Get a checkpoint out of an attempt before it is ended."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from clusterrun.probe.activity import Activity
from clusterrun.probe.durations import format_duration
from clusterrun.probe.slot import NONE
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.ranks import has_left
from clusterrun.watchdog.workers import Workers

_OUT_OF_REACH = (Activity.STOPPED, Activity.EXITED, Activity.UNSEEN)
_MOST_TRIES = 3  # what stops one rank from saving mostly stops all
_STEP_TO_FINISH_SECONDS = 2


def safe_position(ranks: Sequence[Heartbeat]) -> int:
    return max((max(rank.saved_position, rank.resumed_position) for rank in ranks), default=NONE)


def choose_rescuer(ranks: Sequence[Heartbeat], tried: Collection[int]) -> Heartbeat | None:
    """The rank that is furthest on; among equals, one that has not run out of memory."""
    safe = safe_position(ranks)
    able = [r for r in _reachable(ranks) if r.rescuable_position > safe and not r.holds_gil and r.rank not in tried]
    return max(able, key=lambda r: (r.rescuable_position, not r.oom_fresh, -r.rank), default=None)


def worth_waiting_for_a_commit(ranks: Sequence[Heartbeat]) -> bool:
    """Whether steps are unsaved, and the ranks that could save them may just be updating their weights."""
    training = [rank for rank in _reachable(ranks) if rank.resumed_position != NONE and not has_left(rank)]
    return bool(training) and all(rank.rescuable_position == NONE for rank in training) and not _nothing_to_lose(ranks)


def rescue(fleet: Workers, seconds: float) -> str:
    """Have the last finished step saved. Returns what stood in the way, if anything."""
    deadline, tried, obstacle = fleet.clock.now() + seconds, set[int](), ""

    def wait_until_settled(rescuer: Heartbeat | None) -> bool:
        def settled() -> bool:
            ranks = _reachable(fleet.ranks)
            asked = [r for r in ranks if rescuer and r.key == rescuer.key and not r.holds_gil]
            return not any(r.saving for r in ranks) and all(r.rescues_answered == fleet.orders.rescue for r in asked)

        return fleet.wait_until(settled, deadline - fleet.clock.now())

    fleet.wait_until(lambda: not worth_waiting_for_a_commit(fleet.ranks), min(seconds, _STEP_TO_FINISH_SECONDS))
    rescuer = None
    while wait_until_settled(rescuer):
        if rescuer:
            answers = [r.rescue_failure for r in fleet.ranks if r.key == rescuer.key and r.rescue_failure]
            obstacle = f"rank {rescuer.rank} could not save: {answers[0]}" if answers else obstacle
        rescuer = choose_rescuer(fleet.ranks, tried)
        if rescuer is None or len(tried) == _MOST_TRIES:
            return obstacle
        tried.add(rescuer.rank)
        fleet.order(rescue=fleet.orders.rescue + 1, rescue_rank=rescuer.rank)
    return f"the save took more than checkpoint.timeout ({format_duration(seconds)})"


def save_before_stop(fleet: Workers, seconds: float, step_seconds: float) -> str:
    """Ask for a checkpoint at the next step boundary. A program that doesn't get there soon is rescued instead."""
    deadline = fleet.clock.now() + seconds

    def stopped() -> bool:
        return not any(rank.cooperates for rank in _reachable(fleet.ranks))

    fleet.order(checkpoint=True)
    fleet.wait_until(stopped, min(seconds / 2, max(2.0, 3 * step_seconds)))
    obstacle = rescue(fleet, deadline - fleet.clock.now())
    if not _nothing_to_lose(fleet.ranks):
        fleet.wait_until(lambda: stopped() or _nothing_to_lose(fleet.ranks), deadline - fleet.clock.now())
    return obstacle


def account(ranks: Sequence[Heartbeat], safe_before: int, obstacle: str) -> str:
    """What the journal says of it. Nothing, for a program that doesn't tell its checkpoints."""
    safe, reached = safe_position(ranks), max((rank.position for rank in ranks), default=NONE)
    safe_before = max([safe_before, *(rank.resumed_position for rank in ranks)])
    if safe == NONE or reached <= safe_before:
        return ""
    last = f"the checkpoint of step {safe_before}" if safe_before > 0 else "the start"
    if safe > safe_before:
        return f"Saved step {safe}, which keeps the {_steps(safe - max(0, safe_before))} made since {last}."
    why = obstacle or "no rank could save (only Loop can in mid-step, and not while the optimizer changes the weights)"
    return f"No checkpoint could be taken: {why}. Going back to {last} costs {_steps(reached - max(0, safe))}."


def _steps(count: int) -> str:
    return f"{count} step" + "s" * (count != 1)


def _nothing_to_lose(ranks: Sequence[Heartbeat]) -> bool:
    reached = max((rank.position for rank in ranks), default=NONE)
    unsaved = safe_position(ranks) < reached if reached != NONE else any(rank.steps for rank in ranks)
    return not unsaved and not any(rank.saving for rank in _reachable(ranks))


def _reachable(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    return [rank for rank in ranks if rank.activity not in _OUT_OF_REACH and not rank.worker_lost]
