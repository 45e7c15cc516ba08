"""Two kinds of text that records are made of."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Word(str, enum.Enum):
    """An enum whose members are stored, compared and printed as their values."""

    def __str__(self) -> str:
        return str(self.value)


@dataclass(frozen=True)
class Wording:
    """The rest of a sentence about one rank, and about several where that differs."""

    singular: str
    plural: str = ""

    def about(self, count: int) -> str:
        return self.plural if count > 1 and self.plural else self.singular
