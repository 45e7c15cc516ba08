"""Adds up the time that runs have reported."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from clusterrun.records.idling import WASTE, Reason
from clusterrun.runs.usage.formats import Holding, Summary, Use
from clusterrun.runs.usage.reading import Contents, Filed

DEFAULT_PARTITION = "(default)"
_RECOVERIES = ("shrink", "restart", "exclude_node")


@dataclass(frozen=True)
class Stretch:
    """Some time for which a run held GPUs: an attempt, or an allocation's time outside its attempts."""

    user: str
    source: Summary | Holding
    ending: str  # its row under `--by cause`
    seconds: float
    use: Use
    lost_seconds: float = 0.0


@dataclass(frozen=True)
class Totals:
    runs: int
    attempts: int  # that have ended
    hangs: int
    recoveries: int
    gpu_hours: float
    gpu_hours_lost: float
    gpu_hours_measured: float  # in which the utilisation was known
    utilisation: float | None  # in percent, over those hours
    gpu_hours_wasted: dict[str, float]  # by reason


def stretches(contents: Contents) -> list[Stretch]:
    """All the time in the folder, each second once."""
    found = [_of_attempt(each.user, each.content) for each in contents.summaries]
    summarised = {(each.user, each.content.run_id, each.content.attempt) for each in contents.summaries}
    ended = {(each.user, each.content.token) for each in contents.ended}
    for each in _latest([*contents.live, *contents.ended]):
        holding = each.content
        found.append(_outside_attempts(each.user, holding, has_ended=(each.user, holding.token) in ended))
        # The attempt is still running, or no supervisor lived to sum it up.
        if (attempt := holding.attempt) and (each.user, holding.run_id, attempt.number) not in summarised:
            found.append(Stretch(each.user, holding, "(no end seen)", attempt.seconds, attempt.use))
    return found


def total(members: Sequence[Stretch], *, per_node: bool = False) -> Totals:
    """With `per_node`, each stretch counts with one node's share of its GPUs, so that the nodes add up to the whole."""
    held = lost = measured = busy = 0.0
    wasted: dict[str, float] = defaultdict(float)
    for each in members:
        gpus = each.source.gpus / (len(set(each.source.nodes)) or 1) if per_node else each.source.gpus
        held += gpus * each.seconds
        lost += gpus * each.lost_seconds
        measured += gpus * each.use.measured_seconds
        busy += gpus * each.use.measured_seconds * each.use.utilisation
        for reason, seconds in each.use.waste.items():
            wasted[reason] += gpus * seconds
    attempts = [each.source for each in members if isinstance(each.source, Summary)]
    return Totals(
        runs=len({(each.user, each.source.run_id) for each in members}),
        attempts=len(attempts),
        hangs=sum(each.hung for each in attempts),
        recoveries=sum(each.action in _RECOVERIES for each in attempts),
        gpu_hours=_hours(held),
        gpu_hours_lost=_hours(lost),
        gpu_hours_measured=_hours(measured),
        utilisation=round(busy / measured, 1) if measured else None,
        gpu_hours_wasted={reason.value: _hours(wasted[reason.value]) for reason in WASTE},
    )


def totals_by(members: Sequence[Stretch], by: str) -> dict[str, Totals]:
    """The sums for each user, partition, node or cause. The group that lost the most GPU-hours comes first."""
    groups: dict[str, list[Stretch]] = defaultdict(list)
    for each in members:
        for name in _groups_of(each, by):
            groups[name].append(each)
    totals = {name: total(group, per_node=by == "node") for name, group in groups.items()}
    return dict(sorted(totals.items(), key=lambda item: (-item[1].gpu_hours_lost, -item[1].hangs, item[0])))


def _of_attempt(user: str, summary: Summary) -> Stretch:
    return Stretch(user, summary, summary.cause or "(success)", summary.seconds, summary.use, summary.lost_seconds)


def _latest(holdings: Iterable[Filed[Holding]]) -> Iterable[Filed[Holding]]:
    """One for each allocation. A supervisor that was started again may have left several."""
    oldest_first = sorted(holdings, key=lambda each: each.content.seconds)
    return {(each.user, each.content.token): each for each in oldest_first}.values()


def _outside_attempts(user: str, holding: Holding, *, has_ended: bool) -> Stretch:
    use = Use(holding.outside_attempts)
    seconds = sum(holding.outside_attempts.values())
    if has_ended and holding.reason == Reason.SETUP:
        return Stretch(user, holding, "(ended in setup)", seconds, use, lost_seconds=seconds)
    return Stretch(user, holding, "(outside attempts)", seconds, use)


def _groups_of(stretch: Stretch, by: str) -> Iterable[str]:
    match by:
        case "user":
            return [stretch.user]
        case "partition":
            return [stretch.source.partition or DEFAULT_PARTITION]
        case "node":
            return set(stretch.source.nodes) or ["(unknown)"]
        case _:
            return [stretch.ending]


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 4)
