"""The batch that an attempt is given."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Batch:
    size: int | None  # None where the job file sets none
    accumulation: int
    parts: int = 1  # into which a framework's integration cuts each batch

    @property
    def effective(self) -> int | None:
        return self.size and self.size * self.accumulation

    def __str__(self) -> str:
        if self.size is None:
            return "unset" if self.parts == 1 else f"cut into {self.parts}"
        return f"{self.size} x {self.accumulation}" + (f", cut into {self.parts}" if self.parts > 1 else "")
