"""The last check before a job is judged hung.

A heartbeat may be late, so a deadline that passes proves nothing by itself. The supervisor then asks every worker for a
fresh heartbeat, marked with the roll call's number. The job is hung when all have answered and still nothing has moved,
or when some have stayed silent for so long that their node is taken for lost.
"""

from __future__ import annotations

from collections.abc import Sequence

from clusterrun.records.heartbeat import Heartbeat

LEAST_SILENCE_SECONDS = 90  # NFS may hide a new file for a minute
_OUTAGE_SECONDS = 5  # of failed reads in a row; after that, the answers so far are too old to go by


class RollCall:
    def __init__(self, tasks: int, patience_seconds: float) -> None:
        self._tasks = frozenset(range(tasks))
        self._patience_seconds = max(patience_seconds, LEAST_SILENCE_SECONDS)
        self.number = 0
        self._asked_at: float | None = None
        self._last_pass_at = 0.0
        self._last_read_at = 0.0
        self._silent_seconds: dict[int, float] = {}  # by task; only time in which its answer could have been read

    def call_off(self) -> None:
        self._asked_at = None
        self._silent_seconds = {}

    def hold(self, now: float, ranks: Sequence[Heartbeat], *, readable: bool) -> frozenset[int] | None:
        """Begin the roll call, or go on with it. None while it is undecided, and then the tasks that never answered."""
        if self._asked_at is None:
            self._asked_at = self._last_pass_at = self._last_read_at = now
            self._take_a_new_number(ranks)
        elapsed = now - self._last_pass_at
        was_unreadable_for = self._last_pass_at - self._last_read_at
        self._last_pass_at = now
        if not readable:
            return None
        self._last_read_at = now
        if was_unreadable_for > _OUTAGE_SECONDS:
            self._asked_at = now
            self._take_a_new_number(ranks)

        answered = {rank.task for rank in ranks if rank.roll_call >= self.number}
        silent = self._tasks - answered - {rank.task for rank in ranks if rank.ended}
        if not silent:
            return silent
        if not answered:
            return None  # it is the storage that has been lost, and nothing is known
        self._silent_seconds = {task: self._silent_seconds.get(task, 0.0) + elapsed for task in silent}
        had_its_chance = now - self._asked_at > LEAST_SILENCE_SECONDS
        return silent if had_its_chance and min(self._silent_seconds.values()) > self._patience_seconds else None

    def _take_a_new_number(self, ranks: Sequence[Heartbeat]) -> None:
        self.number = max([self.number, *(rank.roll_call for rank in ranks)]) + 1
