"""A run's state as users see it. `rules/lifecycle.py` has the finer states behind it."""

from __future__ import annotations

from clusterrun.records.words import Word


class State(Word):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"  # its journal is gone or can't be read

    @property
    def final(self) -> bool:
        return self in (State.COMPLETED, State.FAILED, State.CANCELLED)
