"""Has the workers of a hung attempt gather what is too dear to gather while it may be healthy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.watchdog.attempt.workers import Workers

_ANSWER_SECONDS = 8


def inspect_hang(workers: Workers, judged: Sequence[Heartbeat]) -> list[Heartbeat]:
    """The `judged` heartbeats, with the flight recorders' collectives and the stacks of processes without a probe."""
    number = workers.orders.inspection + 1
    silent = workers.unanswered()
    workers.order(inspection=number, roll_call=workers.orders.roll_call + 1)

    def all_have_answered() -> bool:
        return all(rank.inspection == number or not rank.live or rank.task in silent for rank in workers.ranks)

    workers.wait_until(all_have_answered, _ANSWER_SECONDS)
    answers = {rank.key: rank for rank in workers.ranks}
    return [_with_findings(rank, answers.get(rank.key, rank)) for rank in judged]


def _with_findings(rank: Heartbeat, answer: Heartbeat) -> Heartbeat:
    stack = rank.stack or answer.stack
    return replace(rank, latest_collectives=answer.latest_collectives, loader_stack=answer.loader_stack, stack=stack)
