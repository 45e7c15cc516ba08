"""Adds up a site's summaries."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from clusterrun.runs.usage import Record

_RECOVERIES = ("shrink", "restart", "exclude_node")


@dataclass(frozen=True)
class Totals:
    runs: int
    attempts: int
    hangs: int
    recoveries: int
    gpu_hours: float
    gpu_hours_lost: float


@dataclass(frozen=True)
class FailingNode:
    node: str
    blamed: int
    attempts: int
    users: int  # several users blaming one node is stronger evidence than one user doing so often
    causes: tuple[str, ...]


def total(records: Sequence[Record], *, per_node: bool = False) -> Totals:
    """The sums over some attempts.

    With `per_node`, each attempt counts with one node's share of its GPUs, so that the nodes add up to the whole.
    """
    summaries = [record.summary for record in records]
    gpus = [each.gpus / (len(set(each.nodes)) or 1) if per_node else each.gpus for each in summaries]
    return Totals(
        runs=len({(record.user, record.summary.run_id) for record in records}),
        attempts=len(summaries),
        hangs=sum(each.hung for each in summaries),
        recoveries=sum(each.action in _RECOVERIES for each in summaries),
        gpu_hours=round(sum(n * each.seconds for n, each in zip(gpus, summaries, strict=True)) / 3600, 4),
        gpu_hours_lost=round(sum(n * each.lost_seconds for n, each in zip(gpus, summaries, strict=True)) / 3600, 4),
    )


def totals_by(records: Sequence[Record], by: str) -> dict[str, Totals]:
    """The sums for each user, partition, node or cause. The group that lost the most GPU-hours comes first."""
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        for name in _groups_of(record, by):
            groups[name].append(record)
    totals = {name: total(members, per_node=by == "node") for name, members in groups.items()}
    return dict(sorted(totals.items(), key=lambda item: (-item[1].gpu_hours_lost, -item[1].hangs, item[0])))


def failing_nodes(records: Sequence[Record]) -> list[FailingNode]:
    """The nodes that were blamed, the most often first."""
    attempts = Counter(node for each in records for node in {*each.summary.nodes, *each.summary.blamed_nodes})
    blames: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        for node in set(record.summary.blamed_nodes):
            blames[node].append(record)
    nodes = [
        FailingNode(
            node,
            blamed=len(blaming),
            attempts=attempts[node],
            users=len({each.user for each in blaming}),
            causes=tuple(sorted({each.summary.cause for each in blaming if each.summary.cause})),
        )
        for node, blaming in blames.items()
    ]
    return sorted(nodes, key=lambda each: (-each.blamed, each.node))


def _groups_of(record: Record, by: str) -> Iterable[str]:
    summary = record.summary
    return {
        "user": {record.user},
        "partition": {summary.partition or "(default)"},
        "node": set(summary.nodes) or {"(unknown)"},
        "cause": {summary.cause or "(success)"},
    }[by]
