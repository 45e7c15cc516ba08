"""Where a step's time goes, from the probe's samples. Pure. These are findings for people: nothing acts on them."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.live.progress import Progress

PARTS = {
    "data": "waiting for data",
    "compute": "computing",
    "waiting": "waiting for other ranks",
    "other": "other work",
}
SLOWDOWN = 1.5

_LEAST_SAMPLED_MS = 3000  # thirty samples; fewer say little
_STRAGGLER_SHARE = 0.2
_STARVED_SHARE = 0.3
_WINDOW_SECONDS = 5.0
_WINDOW_STEPS = 5
_WINDOWS_IN_AN_ATTEMPT = 40
_WINDOWS_COMPARED = 3  # the middle one of three is not moved by a warm-up or a validation


@dataclass(frozen=True)
class Split:
    """Milliseconds in each step."""

    data: float
    compute: float
    waiting: float
    other: float

    @property
    def total(self) -> float:
        return self.data + self.compute + self.waiting + self.other

    def part(self, name: str) -> float:
        return float(getattr(self, name))

    def share(self, name: str) -> float:
        return self.part(name) / self.total if self.total else 0.0


@dataclass(frozen=True)
class Straggler:
    ranks: tuple[int, ...]
    part: str
    own: Split
    peers: Split


@dataclass(frozen=True)
class Window:
    """A stretch of an attempt's history."""

    seconds_per_step: float
    split: Split


@dataclass(frozen=True)
class Slowdown:
    before: Window
    now: Window

    @property
    def factor(self) -> float:
        return self.now.seconds_per_step / self.before.seconds_per_step

    @property
    def part(self) -> str | None:
        """None where the probe can't tell the parts apart."""
        if self.now.split.total == self.now.split.other:
            return None
        return max(PARTS, key=lambda name: self.now.split.part(name) - self.before.split.part(name))


def split_by_rank(ranks: Sequence[Heartbeat]) -> dict[int, Split]:
    """Empty until there are enough samples, and for a program that never calls torch."""
    sampled = [r for r in ranks if r.steps and r.data_ms + r.compute_ms + r.sync_ms + r.other_ms >= _LEAST_SAMPLED_MS]
    if not any(rank.data_ms or rank.compute_ms or rank.sync_ms for rank in sampled):
        return {}
    totals = zip(sampled, total_milliseconds(sampled), strict=True)
    return {rank.rank: Split(*(ms / rank.steps for ms in parts)) for rank, parts in totals}


def total_milliseconds(ranks: Sequence[Heartbeat]) -> list[tuple[int, int, int, int]]:
    """For each rank, in the order of PARTS."""
    # A stack can't tell a backward pass from the wait at its end. The rank that spends least there waits for nobody.
    backward = min((rank.sync_ms for rank in ranks), default=0)
    return [(rank.data_ms, rank.compute_ms + backward, rank.sync_ms - backward, rank.other_ms) for rank in ranks]


def typical(splits: Iterable[Split]) -> Split:
    listed = list(splits)
    return Split(*(statistics.median(split.part(name) for split in listed) for name in PARTS))


def find_straggler(splits: dict[int, Split]) -> Straggler | None:
    """The ranks that the others spend much of each step waiting for."""
    usual_wait = statistics.median_high([split.share("waiting") for split in splits.values()] or [0.0])
    if usual_wait < _STRAGGLER_SHARE:
        return None
    late = tuple(rank for rank, split in splits.items() if split.share("waiting") < usual_wait / 3)
    own = typical(splits[rank] for rank in late)
    peers = typical(s for rank, s in splits.items() if rank not in late)
    part = max(("data", "compute", "other"), key=lambda name: own.part(name) - peers.part(name))
    return Straggler(late, part, own, peers)


def starved(splits: dict[int, Split]) -> bool:
    """Whether every rank waits long for its data."""
    return bool(splits) and all(split.share("data") >= _STARVED_SHARE for split in splits.values())


def windows(history: Sequence[Progress]) -> Iterator[Window]:
    """Each ends on a step, so a hang at the history's end is in none."""
    points = [point for before, point in itertools.pairwise(history) if point.steps > before.steps]
    if not points:
        return
    least_seconds = max(_WINDOW_SECONDS, (points[-1].seconds - points[0].seconds) / _WINDOWS_IN_AN_ATTEMPT)
    start = points[0]
    for point in points:
        steps = point.steps - start.steps
        seconds = point.seconds - start.seconds
        if steps >= _WINDOW_STEPS and seconds >= least_seconds:
            parts = ((getattr(point, f"{name}_ms") - getattr(start, f"{name}_ms")) / steps for name in PARTS)
            yield Window(seconds / steps, Split(*parts))
            start = point


def find_slowdown(histories: Iterable[Sequence[Progress]]) -> Slowdown | None:
    """Compares the end of these attempts, which must share a batch, with their beginning."""
    stretches = [window for history in histories for window in windows(history)]
    if len(stretches) < 2 * _WINDOWS_COMPARED:
        return None
    early = stretches[: max(_WINDOWS_COMPARED, len(stretches) // 4)]
    slowdown = Slowdown(_middle(early), _middle(stretches[-_WINDOWS_COMPARED:]))
    return slowdown if slowdown.factor >= SLOWDOWN else None


def _middle(stretches: Sequence[Window]) -> Window:
    return sorted(stretches, key=lambda window: window.seconds_per_step)[len(stretches) // 2]
