"""The batch that an attempt is given."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Batch:
    size: int | None  # None where the job file sets none
    accumulation: int

    @property
    def effective(self) -> int | None:
        return self.size and self.size * self.accumulation

    def __str__(self) -> str:
        return "unset" if self.size is None else f"{self.size} x {self.accumulation}"
