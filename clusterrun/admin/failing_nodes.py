"""Gathers what runs have held against each node."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clusterrun.runs.usage.reading import Contents


@dataclass(frozen=True)
class Charge:
    """One run's blame of a node."""

    time: float
    user: str
    job_id: str | None
    cause: str | None  # of the attempt's end, or the name of the check that failed
    confirmed: bool | None  # None where the run did not say
    withdrawn: bool  # the run later found that the fault was not the node's
    evidence: tuple[str, ...]


@dataclass(frozen=True)
class FailingNode:
    node: str
    blamed: int  # without the charges that were withdrawn
    attempts: int
    users: int  # several users blaming one node is stronger evidence than one user doing so often
    causes: tuple[str, ...]
    blame: tuple[Charge, ...]  # the latest first


def failing_nodes(contents: Contents) -> list[FailingNode]:
    """The nodes that were blamed, the most often first."""
    charges: dict[str, list[Charge]] = defaultdict(list)
    for node, charge in _charges(contents):
        charges[node].append(charge)
    summaries = (each.content for each in contents.summaries)
    attempts = Counter(node for each in summaries for node in {*each.nodes, *each.blamed_nodes})
    nodes = [_failing_node(node, against, attempts[node]) for node, against in charges.items()]
    return sorted(nodes, key=lambda each: (-each.blamed, each.node))


def _failing_node(node: str, charges: Sequence[Charge], attempts: int) -> FailingNode:
    standing = [each for each in charges if not each.withdrawn]
    return FailingNode(
        node,
        blamed=len(standing),
        attempts=attempts,
        users=len({each.user for each in standing}),
        causes=tuple(sorted({each.cause for each in standing if each.cause})),
        blame=tuple(sorted(charges, key=lambda each: -each.time)),
    )


def _charges(contents: Contents) -> Iterator[tuple[str, Charge]]:
    cleared_at = _clearings(contents)

    def is_withdrawn(user: str, run_id: str, node: str, time: float) -> bool:
        return cleared_at.get((user, run_id, node), -1) >= time

    for filed in contents.summaries:
        user, time, summary = filed.user, filed.written_at, filed.content
        for node in set(summary.blamed_nodes):
            withdrawn = is_withdrawn(user, summary.run_id, node, time)
            yield (
                node,
                Charge(time, user, summary.job_id, summary.cause, summary.confirmed, withdrawn, summary.evidence),
            )
    for failed in contents.blames:
        user, time, blame = failed.user, failed.written_at, failed.content
        for node in set(blame.nodes):  # a withdrawal is listed too, as its evidence may show a fault in the check
            withdrawn = is_withdrawn(user, blame.run_id, node, time)
            yield node, Charge(time, user, blame.job_id, blame.check, True, withdrawn, blame.evidence)


def _clearings(contents: Contents) -> dict[tuple[str, str, str], float]:
    """When each run last took back its blame of a node, by user, run and node. Nobody can take back another's."""
    clearings = [
        (each.written_at, each.user, each.content.run_id, each.content.cleared_nodes) for each in contents.summaries
    ]
    clearings += [
        (each.written_at, each.user, each.content.run_id, each.content.nodes)
        for each in contents.blames
        if each.content.withdrawn
    ]
    return {(user, run_id, node): time for time, user, run_id, nodes in sorted(clearings) for node in nodes}
