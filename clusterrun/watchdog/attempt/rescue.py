"""Gets a checkpoint out of an attempt before it is ended. Both functions return what stood in the way, if anything."""

from __future__ import annotations

from clusterrun.probe.durations import format_duration
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.saving import choose_rescuer, is_writing, nothing_to_lose, reachable, worth_waiting_for_a_commit
from clusterrun.watchdog.attempt.workers import Workers

_MOST_TRIES = 3  # what stops one rank from saving mostly stops all
_STEP_TO_FINISH_SECONDS = 2


def rescue(workers: Workers, seconds: float) -> str:
    """Have one rank after another try to save the last finished step from a side thread, until one has."""
    deadline = workers.clock.now() + seconds
    workers.wait_until(lambda: not worth_waiting_for_a_commit(workers.ranks), min(seconds, _STEP_TO_FINISH_SECONDS))
    tried: set[int] = set()
    rescuer: Heartbeat | None = None
    obstacle = ""
    while _await_answer(workers, rescuer, deadline):
        for rank in workers.ranks:
            if rescuer and rank.key == rescuer.key and rank.rescue_failure:
                obstacle = f"rank {rank.rank} could not save: {rank.rescue_failure}"
        rescuer = choose_rescuer(workers.ranks, tried)
        if rescuer is None or len(tried) == _MOST_TRIES:
            return obstacle
        tried.add(rescuer.rank)
        workers.order(rescue=workers.orders.rescue + 1, rescue_rank=rescuer.rank)
    return f"the save took more than checkpoint.timeout ({format_duration(seconds)})"


def save_before_stop(workers: Workers, seconds: float, step_seconds: float) -> str:
    """Ask for a checkpoint at the next step boundary. A program that doesn't get there soon is rescued instead."""
    deadline = workers.clock.now() + seconds

    def stopped() -> bool:
        return not any(rank.cooperates for rank in reachable(workers.ranks))

    workers.order(checkpoint=True)
    workers.wait_until(stopped, min(seconds / 2, max(2.0, 3 * step_seconds)))
    obstacle = rescue(workers, deadline - workers.clock.now())
    if not nothing_to_lose(workers.ranks):
        workers.wait_until(lambda: stopped() or nothing_to_lose(workers.ranks), deadline - workers.clock.now())
    return obstacle


def _await_answer(workers: Workers, rescuer: Heartbeat | None, deadline: float) -> bool:
    """Wait until no rank is saving, and the rescuer has answered or no longer can. False at the deadline."""

    def settled() -> bool:
        ranks = reachable(workers.ranks)
        asked = [rank for rank in ranks if rescuer and rank.key == rescuer.key and not rank.holds_gil]
        answered = all(rank.rescues_answered == workers.orders.rescue for rank in asked)
        return answered and not any(map(is_writing, ranks))

    return workers.wait_until(settled, deadline - workers.clock.now())
