"""How much host memory a rank holds, with its loader workers and other children."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

import psutil

from clusterrun.worker import tree
from clusterrun.worker.image_servers import without_image_servers

# A reading walks each process's pages, and holds up its allocations meanwhile. So readings get rarer as they get
# dearer, and as the attempt gets older.
_REST_PER_SECOND_SPENT = 100
_REST_PER_SECOND_OF_AGE = 0.03  # the rule for leaks keeps no readings that are closer than this
_FIRST_READINGS = 16  # these come sooner, so that a quick leak shows too
_FIRST_REST_PER_SECOND_SPENT = 5


class MemoryMeter:
    def __init__(self) -> None:
        self.own_bytes = 0
        self.children_bytes = 0
        self.steps = 0  # at the last reading
        self._readings = 0
        self._began = self._due_at = time.monotonic()

    def measure(self, process: psutil.Process, steps: int) -> None:
        now = time.monotonic()
        if now < self._due_at or steps == self.steps:
            return
        spent_before = time.thread_time()
        self.own_bytes = _held_by([process])
        self.children_bytes = _held_by(without_image_servers(tree.descendants(process.pid)))
        self.steps = steps
        spent = time.thread_time() - spent_before
        self._readings += 1
        rest = _REST_PER_SECOND_SPENT if self._readings > _FIRST_READINGS else _FIRST_REST_PER_SECOND_SPENT
        self._due_at = now + max(rest * spent, _REST_PER_SECOND_OF_AGE * (now - self._began))


def _held_by(processes: Iterable[psutil.Process]) -> int:
    """A shared page is split among its sharers. So the sum is true, and it grows as forked workers copy pages."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            total += getattr(process.memory_full_info(), "pss", 0)
    return total
