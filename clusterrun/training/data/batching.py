"""How much data a step takes, and how a rank's share of it is split into micro-batches. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Cut:
    """All that decides where an epoch is cut into steps. A shrink leaves it as it is."""

    effective: int  # over all ranks and micro-batches
    shares: int | None = None  # the number of ranks, if a budget is filled rank by rank
    reach: int | None = None  # the number of ranks, if each must have a sample in every step


@dataclass(frozen=True)
class Batching:
    size: int
    accumulation: int = 1
    world_size: int = 1
    scope: str = "rank"
    budget: bool = False  # `size` is a sum of lengths, not a count
    reach_every_rank: bool = False

    def __post_init__(self) -> None:
        if min(self.size, self.accumulation, self.world_size) < 1:
            raise ValueError(f"The batch size, the accumulation and the world size must be 1 or more: {self}.")
        if self.scope == "global" and not self.budget and self.size % self.world_size:
            raise ValueError(
                f"A global batch of {self.size} can't be divided among {self.world_size} ranks. "
                f"Make it a multiple of {self.world_size}."
            )

    @property
    def held(self) -> float:
        """The largest micro-batch of one rank."""
        return self.size / self.world_size if self.scope == "global" else self.size

    @property
    def cut(self) -> Cut:
        effective = self.size * self.accumulation * (1 if self.scope == "global" else self.world_size)
        ranks = self.world_size
        return Cut(effective, ranks if self.budget else None, ranks if self.reach_every_rank else None)

    def parts(self, step_samples: int) -> int:
        """Into how many micro-batches every rank splits its share of a step that is counted in samples."""
        return math.ceil(math.ceil(step_samples / self.world_size) / self.held)


def split_evenly(samples: list[int], parts: int) -> list[list[int]]:
    """Split `samples` into micro-batches of nearly equal size.

    16 in four parts is 4+4+4+4 even where 5 would fit, because a last micro-batch of one would crash BatchNorm.
    """
    parts = min(parts, len(samples))
    return [samples[len(samples) * part // parts : len(samples) * (part + 1) // parts] for part in range(parts)]


def split_within(samples: list[int], lengths: Sequence[float], budget: float) -> list[list[int]]:
    """The fewest micro-batches that each stay within `budget`. A sample that is over it by itself goes alone."""
    edges = [0]
    held = 0.0
    for place, length in enumerate(lengths):
        if place and held + length > budget:
            edges.append(place)
            held = 0.0
        held += length
    even = split_evenly(list(range(len(samples))), len(edges))
    if all(len(part) == 1 or sum(lengths[place] for place in part) <= budget for part in even):
        return split_evenly(samples, len(edges))
    return [samples[start:end] for start, end in pairwise([*edges, len(samples)])]
