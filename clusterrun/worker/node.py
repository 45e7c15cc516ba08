"""A node's link to shared storage: one of its workers publishes the heartbeats of all, and fetches the orders."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.files import read_json
from clusterrun.runs.layout import AttemptDir
from clusterrun.runs.live.heartbeats import parse_heartbeats, write_heartbeats
from clusterrun.runs.live.orders import Launch, Orders, read_orders, write_orders

_ALERT_SECONDS = 5  # after news, more is likely to follow: look for orders at every turn


class Node:
    def __init__(self, attempt: AttemptDir, launch: Launch, task: int, scratch: Path) -> None:
        self._attempt = attempt
        self._launch = launch
        self._task = task
        self._folder = scratch
        self._rank = task // launch.tasks_per_node
        self._news = self._folder / "news"
        self._link_lock = os.open(self._folder / "link.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._publish_lock = os.open(self._folder / "publish.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._is_link = False
        self._publish_at = self._alert_until = 0.0
        self._orders = Orders()

    @property
    def alert(self) -> bool:
        return time.monotonic() < self._alert_until

    def report(self, heartbeats: list[Heartbeat], *, urgent: bool) -> None:
        with contextlib.suppress(OSError):
            write_heartbeats(self._folder / f"task-{self._task}.json", heartbeats, worker=os.getpid())
            if urgent:
                self._news.touch()
                self._alert_until = time.monotonic() + _ALERT_SECONDS

    def exchange(self) -> Orders:
        """Do the link's duties if they fall to this worker, and return the latest orders."""
        if not self._is_link:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._link_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._is_link = True
        if self._is_link:
            with contextlib.suppress(OSError):  # storage may come back; until then the supervisor knows nothing new
                self._relay()
        else:
            self._orders = read_orders(self._folder / "orders.json") or self._orders
        return self._orders

    def leave(self) -> None:
        """Publish this worker's last word. The last one out removes the folder."""
        with self._publishing():
            heartbeats = self._gather()
            if not heartbeats:
                return
            with contextlib.suppress(OSError):
                write_heartbeats(self._attempt.heartbeat(self._rank), heartbeats)
            if len({h.task for h in heartbeats if h.ended or h.worker_lost}) == self._launch.tasks_per_node:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _relay(self) -> None:
        now = time.monotonic()
        if news := self._news.exists():
            self._news.unlink()
            self._alert_until = now + _ALERT_SECONDS
        due = now >= self._publish_at
        if due or self.alert:
            orders = read_orders(self._attempt.orders)
            if orders and orders != self._orders:
                self._orders = orders
                self._alert_until = now + _ALERT_SECONDS
                write_orders(self._folder / "orders.json", orders)
        if due or news:
            self._publish_at = now + self._launch.heartbeat_seconds
            with self._publishing():
                write_heartbeats(self._attempt.heartbeat(self._rank), self._gather())

    @contextlib.contextmanager
    def _publishing(self) -> Iterator[None]:
        fcntl.flock(self._publish_lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._publish_lock, fcntl.LOCK_UN)

    def _gather(self) -> list[Heartbeat]:
        gathered = []
        first = self._rank * self._launch.tasks_per_node
        for task in range(first, first + self._launch.tasks_per_node):
            path = self._folder / f"task-{task}.json"
            with contextlib.suppress(OSError, ValueError):
                document = read_json(path)
                if gone := not psutil.pid_exists(document["worker"]):
                    document = read_json(path)  # it may have said its last word in between
                for heartbeat in parse_heartbeats(document):
                    heartbeat.worker_lost = gone and not heartbeat.ended
                    gathered.append(heartbeat)
        return gathered
