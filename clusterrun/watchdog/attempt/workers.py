"""The workers of one attempt, as the supervisor reaches them: heartbeats in, orders out."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.ranks import mark_device_waits
from clusterrun.runs.layout import AttemptDir
from clusterrun.runs.live.heartbeats import read_heartbeats
from clusterrun.runs.live.orders import Orders, read_orders, write_orders

_LONGEST_GAP_SECONDS = 2.0
_SECONDS_PER_NODE = 0.001  # bounds the reads a second, however large the job


def collect_garbage_seldom() -> None:
    """Each pass over a large job would set off a full collection, which walks every heartbeat and finds nothing."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 100 * old)


class Clock:
    """Monotonic seconds that stand still while this process does: suspended, or blocked on storage."""

    def __init__(self) -> None:
        self._now = 0.0
        self._read_at = time.monotonic()

    def now(self) -> float:
        before = self._read_at
        self._read_at = time.monotonic()
        self._now += min(self._read_at - before, _LONGEST_GAP_SECONDS)
        return self._now

    def skip(self, seconds: float) -> None:
        self._now += seconds

    def sleep(self, seconds: float) -> None:
        """In pieces, so that a long sleep is not taken for a suspension."""
        piece = _LONGEST_GAP_SECONDS / 2
        while seconds > 0:
            time.sleep(min(seconds, piece))
            seconds -= piece
            self.now()


class Workers:
    def __init__(self, attempt: AttemptDir, nodes: tuple[str, ...], tasks_per_node: int) -> None:
        self.attempt = attempt
        self.nodes = nodes
        self.tasks_per_node = tasks_per_node
        self.tasks = len(nodes) * tasks_per_node
        self.clock = Clock()
        self.ranks: list[Heartbeat] = []
        self.readable = True  # at the last poll, every file could be read and the orders were out
        self.orders = read_orders(attempt.orders) or Orders()
        self._delivered = self.orders
        self._paths = [attempt.heartbeat(node) for node in range(len(nodes))]
        self._by_node: list[list[Heartbeat]] = [[] for _ in nodes]

    def poll(self) -> list[Heartbeat]:
        """The last heartbeat known of each rank."""
        self._deliver()
        self.readable = self.orders_delivered
        for node, path in enumerate(self._paths):
            try:
                self._by_node[node] = read_heartbeats(path)
            except FileNotFoundError:
                if self._by_node[node]:  # else the node has just not written one yet
                    self.readable = False
            except (OSError, ValueError):
                self.readable = False
        self.ranks = [rank for ranks in self._by_node for rank in ranks]
        mark_device_waits(self.ranks)
        return self.ranks

    @property
    def orders_delivered(self) -> bool:
        return self._delivered == self.orders

    def order(self, **changes: Any) -> None:
        self.orders = replace(self.orders, **changes)
        self._deliver()

    def rest(self, seconds: float) -> None:
        self.clock.sleep(max(seconds, _SECONDS_PER_NODE * len(self.nodes)))

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = self.clock.now() + seconds
        self.poll()
        while not condition():
            if self.clock.now() >= deadline:
                return False
            self.rest(0.02)
            self.poll()
        return True

    def unanswered(self) -> dict[int, str]:
        """The tasks that have neither answered the last roll call nor ended, with their nodes."""
        roll_call = max(1, self.orders.roll_call)
        heard = {rank.task for rank in self.ranks if rank.ended or rank.worker_lost or rank.roll_call >= roll_call}
        return self.nodes_of(set(range(self.tasks)) - heard)

    def nodes_of(self, tasks: set[int] | frozenset[int]) -> dict[int, str]:
        return {task: self.nodes[task // self.tasks_per_node] for task in sorted(tasks)}

    def all_ended(self) -> bool:
        return len({rank.task for rank in self.ranks if rank.ended or rank.worker_lost}) == self.tasks

    def exit_codes(self) -> list[int | None]:
        codes = {rank.task: rank.exit_code for rank in self.ranks}
        return [codes.get(task) for task in range(self.tasks)]

    def _deliver(self) -> None:
        if not self.orders_delivered:
            with contextlib.suppress(OSError):  # tried again at the next poll
                write_orders(self.attempt.orders, self.orders)
                self._delivered = self.orders
