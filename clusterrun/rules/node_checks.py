"""What the nodes' reports mean: which of them are faulty, and whether to go on without them.

To exclude a node is a hypothesis, which the next allocation tests. A check that fails everywhere says more about itself
than about the nodes, so the run then stops and takes its blame back.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.events import Event, NodesChecked
from clusterrun.records.node_check import FAILINGS, REPORT_MARK, Check, NodeFault

MOST_FAILED_ALLOCATIONS = 5  # in a row
_REPORT = re.compile(rf"{REPORT_MARK} (\S+) (begins|evidence|failed|passed) ?(.*)")
_MOST_NAMED = 4
_OTHER_LINES = 3
_WAY_ROUND = "pass recovery.check_nodes=false to do without it"


@dataclass
class _Report:
    check: Check = Check.START  # the last that it began
    evidence: list[str] = field(default_factory=list)
    ending: str = ""


def has_begun(output: str) -> bool:
    """Whether any node has been heard from."""
    return bool(_REPORT.search(output))


def faults_in(output: str, nodes: Sequence[str]) -> tuple[NodeFault, ...]:
    """`output` is that of `srun --label`, with a task on each of `nodes`."""
    reports = {node: _Report() for node in nodes}
    for node, word, text in _REPORT.findall(output):
        report = reports.setdefault(node, _Report())
        if word == "begins":
            report.check = Check(text)
        elif word == "evidence":
            report.evidence.append(text)
        else:
            report.ending = word
    faults = []
    for task, node in enumerate(nodes):
        report = reports[node]
        if not report.ending:
            own_lines = re.findall(rf"(?m)^ *{task}: (?!{REPORT_MARK})(.+)", output)
            report.evidence = [*own_lines[-_OTHER_LINES:], "it gave no answer"]
        if report.ending != "passed":
            faults.append(NodeFault(node, report.check, tuple(report.evidence)))
    return _with_blame_on_an_unreachable_master(tuple(faults), nodes)


def _with_blame_on_an_unreachable_master(faults: tuple[NodeFault, ...], nodes: Sequence[str]) -> tuple[NodeFault, ...]:
    """Where several nodes try and none gets through, the one that they try to reach is the likelier fault."""
    cut_off = [fault for fault in faults if fault.check is Check.NETWORK]
    if len(nodes) > 2 and [fault.node for fault in faults] == [fault.node for fault in cut_off] == list(nodes[1:]):
        return (NodeFault(nodes[0], Check.NETWORK, ("no other node could reach it", *cut_off[0].evidence)),)
    return faults


def out_of_time(time_limit: Diagnosis, output: str, nodes: Sequence[str]) -> Diagnosis:
    """For an allocation whose time ran out during the check. That blames no node, and the next one may be quicker."""
    if not has_begun(output):
        last_lines = output.strip().splitlines()[-1:]
        summary = "the allocation's time ran out before any node had answered to srun"
        return replace(time_limit, summary=summary, evidence=(*time_limit.evidence, *last_lines), may_pass=True)
    summary = "the allocation's time ran out during the check of the nodes"
    if faults := faults_in(output, nodes)[:_MOST_NAMED]:
        summary += ", with " + ", ".join(f"{fault.node} at `{fault.check}`" for fault in faults)
    return replace(time_limit, summary=summary, may_pass=True)


def failed_in_a_row(history: Iterable[Event]) -> list[NodesChecked]:
    """The checks that have failed since the last that passed, or since `resume`."""
    failed: list[NodesChecked] = []
    for event in history:
        if isinstance(event, NodesChecked) and event.faults:
            failed.append(event)
        elif isinstance(event, (NodesChecked, events.Resumed)):
            failed.clear()
    return failed


def judge(
    nodes: tuple[str, ...],
    faults: tuple[NodeFault, ...],
    seconds: float,
    earlier: Sequence[NodesChecked],
    *,
    only_reports: bool = False,
) -> NodesChecked:
    """`earlier` are the checks that have failed in a row before this one."""
    if not faults or only_reports:
        return NodesChecked(nodes, seconds, faults)
    failing = tuple(fault.node for fault in faults)
    blamed_before = {node for check in earlier for node in check.exclude}
    if doubted := _doubted_check(nodes, faults, earlier):
        where = "on new nodes too" if any(_fails(check, doubted) for check in earlier) else "on every node"
        remedy = "ask your admins" if doubted is Check.HEALTH_CHECK else _WAY_ROUND
        reason = f"It fails {where}, so the check itself may be wrong: mend what it names, or {remedy}"
        readmit = tuple(fault.node for check in earlier for fault in check.faults if fault.check is doubted)
        return NodesChecked(nodes, seconds, faults, stop_reason=reason, doubted=doubted, readmit=readmit)
    if blamed_before.issuperset(failing):
        return NodesChecked(nodes, seconds, faults, stop_reason="It failed before, and SLURM gave it to the job again")
    if len(earlier) + 1 >= MOST_FAILED_ALLOCATIONS:
        reason = f"{MOST_FAILED_ALLOCATIONS} allocations in a row have had a faulty node"
        return NodesChecked(nodes, seconds, faults, exclude=failing, stop_reason=reason)
    return NodesChecked(nodes, seconds, faults, exclude=failing)


def _doubted_check(nodes: Sequence[str], faults: Sequence[NodeFault], earlier: Sequence[NodesChecked]) -> Check | None:
    """One that fails on each of several nodes, or that failed before and fails on all that are new to the run."""
    seen = {node for check in earlier for node in check.nodes}
    new = set(nodes) - seen
    for check in Check:
        failing = {fault.node for fault in faults if fault.check is check}
        if len(nodes) > 1 and failing == set(nodes):
            return check
        if new and new <= failing and any(_fails(each, check) for each in earlier):
            return check
    return None


def _fails(checked: NodesChecked, check: Check) -> bool:
    return any(fault.check is check for fault in checked.faults)


def obstacle_in(checked: NodesChecked) -> Diagnosis | None:
    """What keeps the run from training in the allocation that was checked."""
    if not (checked.exclude or checked.stop_reason):
        return None
    summary = ". ".join(filter(None, [describe_faults(checked.faults), checked.stop_reason]))
    return Diagnosis(
        Cause.NODE_FAILURE,
        summary,
        culprit_nodes=checked.exclude,
        evidence=evidence_of(checked.faults),
        stop_reason=checked.stop_reason,
    )


def describe_faults(faults: Sequence[NodeFault]) -> str:
    """As in "n1, n2 failed the site's health_check"."""
    parts = []
    for check, failing in FAILINGS.items():
        if names := [fault.node for fault in faults if fault.check is check]:
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            parts.append(f"{', '.join(names[:_MOST_NAMED])}{more} {failing}")
    return "; ".join(parts)


def evidence_of(faults: Sequence[NodeFault]) -> tuple[str, ...]:
    """Of the first few nodes. Those that printed the same are shown once."""
    nodes_by_evidence = {fault.evidence: fault.node for fault in reversed(faults[:_MOST_NAMED])}
    return tuple(f"{node}: {line}" for evidence, node in reversed(nodes_by_evidence.items()) for line in evidence)
