"""Follows each rank's memory through an attempt, to tell whether it grew steadily, as it does with a leak."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import MemoryGrowth

_MOST_READINGS = 32
_FEWEST_READINGS = 4
_WARM_UP_SHARE = 0.1  # of the steps. Caches and optimizer states fill then.
_LEAST_GROWTH_BYTES = 32 * 2**20
_LEAST_GROWTH_SHARE = 0.1
_LEAST_PACE = 1 / 3  # in each third of the attempt, against its mean pace

_HOLDERS = ("process", "children", "gpu")
Reading = tuple[int, int]  # steps, and bytes


class MemoryWatch:
    def __init__(self) -> None:
        # For each rank, readings that are spread over the whole attempt: its steps, then the bytes of each holder.
        self._readings: dict[int, list[tuple[int, ...]]] = {}

    def observe(self, ranks: Sequence[Heartbeat]) -> None:
        for rank in ranks:
            kept = self._readings.setdefault(rank.rank, [])
            if rank.measured_at_step <= (kept[-1][0] if kept else 0):
                continue
            if len(kept) > 1 and kept[-1][0] - kept[-2][0] < rank.measured_at_step // _MOST_READINGS:
                kept.pop()  # the newest takes the place of one that is too close to the one before
            kept.append((rank.measured_at_step, rank.own_bytes, rank.children_bytes, rank.gpu_memory_bytes))

    def growth(self) -> tuple[MemoryGrowth, ...]:
        """For each kind of holder, the rank on which it grew most, if it grew steadily on any."""
        found = []
        for column, holder in enumerate(_HOLDERS, start=1):
            series = {rank: [(each[0], each[column]) for each in kept] for rank, kept in self._readings.items()}
            grown = filter(None, (_steady_growth(rank, holder, readings) for rank, readings in series.items()))
            found.append(max(grown, key=lambda each: each.last_bytes - each.first_bytes, default=None))
        return tuple(filter(None, found))


def describe_growth(growth: MemoryGrowth) -> str:
    holder = {
        "process": f"rank {growth.rank}",
        "children": f"rank {growth.rank}'s loader workers and other children",
        "gpu": f"rank {growth.rank}'s GPU memory",
    }[growth.holder]
    first, last = (f"{amount / 2**20:,.0f} MiB" for amount in (growth.first_bytes, growth.last_bytes))
    return f"{holder} grew steadily, from {first} after {growth.first_step} steps to {last} after {growth.last_step}"


def _steady_growth(rank: int, holder: str, readings: Sequence[Reading]) -> MemoryGrowth | None:
    # Loader workers come and go with the epochs, and a reading between two of them says nothing.
    warm = [(steps, held) for steps, held in readings if held and steps >= _WARM_UP_SHARE * readings[-1][0]]
    if len(warm) < _FEWEST_READINGS:
        return None
    marks = [warm[(len(warm) - 1) * third // 3] for third in range(4)]
    grown = marks[-1][1] - marks[0][1]
    if grown < max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * marks[-1][1]):
        return None
    if any(_pace(*pair) < _LEAST_PACE * _pace(marks[0], marks[-1]) for pair in itertools.pairwise(marks)):
        return None
    return MemoryGrowth(rank, holder, *marks[0], *marks[-1])


def _pace(before: Reading, after: Reading) -> float:
    return (after[1] - before[1]) / (after[0] - before[0])
