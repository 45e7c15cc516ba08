"""A phase: one start of a job's `before` or `after` lines."""

from __future__ import annotations

from dataclasses import dataclass

from clusterrun.records.words import Word


class PhaseName(Word):
    BEFORE = "before"
    AFTER = "after"


@dataclass
class Phase:
    name: PhaseName
    number: int  # counts the starts under this name: one that was cut short or failed is started again
    node: str
    started_at: float
    ended_at: float | None = None
    seconds: float | None = None  # None while it runs, and where no supervisor saw it end
    failure: str = ""

    @property
    def completed(self) -> bool:
        return self.ended_at is not None and not self.failure
