"""How much of a stretch of training was wasted, and on what. Pure."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.idling import Reason
from clusterrun.runs.live import timing

_NOTABLE_SHARE = 0.2
_BUSY_PERCENT = 50
_UNUSED_PERCENT = 0.5
_FEWEST_READINGS = 5  # of a GPU, before it is called unused

Gpu = tuple[str, int]  # its node, and its index there


@dataclass(frozen=True)
class Moment:
    at: float = 0.0
    ranks: Sequence[Heartbeat] = ()
    # For each GPU, since the attempt began: how often its utilisation was read, and the sum of the percentages.
    readings: Mapping[Gpu, int] = field(default_factory=dict)
    percent_sums: Mapping[Gpu, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Window:
    seconds: float
    shares: dict[Reason, float]  # of the time of all the job's GPUs
    reason: Reason

    @property
    def wasted_seconds(self) -> Counter[str]:
        return Counter({reason: share * self.seconds for reason, share in self.shares.items()})


def judge(start: Moment, end: Moment) -> Window:
    percents = _mean_percents(start, end)
    used = [percent for percent in percents if percent >= _UNUSED_PERCENT]
    unused_share = 1 - len(used) / len(percents) if used else 0.0
    splits = _splits(start, end)

    data_share = statistics.fmean(split.share("data") for split in splits.values()) if splits else 0.0
    if used:  # a GPU works through its queue while the host fetches the next batch, and that wait costs nothing
        data_share = min(data_share, 1 - statistics.fmean(used) / 100)
    straggler_share = 0.0
    if timing.find_straggler(splits):  # its peers' GPUs look busy, as NCCL spins while it waits
        straggler_share = statistics.fmean(split.share("waiting") for split in splits.values())
        unused_share = 0.0  # a straggler's own GPU may do nothing
    shares = {
        Reason.STRAGGLER: straggler_share,
        Reason.DATA_WAIT: data_share * (1 - unused_share),
        Reason.UNUSED_GPUS: unused_share,
    }
    worst = max(shares, key=lambda reason: shares[reason])
    if straggler_share and sum(shares.values()) >= _NOTABLE_SHARE:
        reason = Reason.STRAGGLER  # also where it is late for want of data
    elif shares[worst] >= _NOTABLE_SHARE:
        reason = worst
    elif percents:
        reason = Reason.NONE if statistics.fmean(percents) >= _BUSY_PERCENT else Reason.UNKNOWN
    else:
        reason = Reason.NONE if splits else Reason.UNKNOWN
    return Window(end.at - start.at, shares, reason)


def _mean_percents(start: Moment, end: Moment) -> list[float]:
    """Of each GPU that was read often enough."""
    means = []
    for gpu, readings_by_the_end in end.readings.items():
        readings = readings_by_the_end - start.readings.get(gpu, 0)
        if readings >= _FEWEST_READINGS:
            means.append((end.percent_sums[gpu] - start.percent_sums.get(gpu, 0)) / readings)
    return means


def _splits(start: Moment, end: Moment) -> dict[int, timing.Split]:
    """Where each rank's time went between the two. Empty where the probe can't tell."""
    before = {rank.key: rank for rank in start.ranks}
    return timing.split_by_rank([_since(before[rank.key], rank) for rank in end.ranks if rank.key in before])


def _since(before: Heartbeat, after: Heartbeat) -> Heartbeat:
    """The probe's samples between two heartbeats, as if they were those of one step."""
    return Heartbeat(
        after.rank,
        after.task,
        steps=1,
        data_ms=max(0, after.data_ms - before.data_ms),
        compute_ms=max(0, after.compute_ms - before.compute_ms),
        sync_ms=max(0, after.sync_ms - before.sync_ms),
        other_ms=max(0, after.other_ms - before.other_ms),
    )
