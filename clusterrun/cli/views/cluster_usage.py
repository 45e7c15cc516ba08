"""`cluster usage`: what the runs have reported, added up."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime

from clusterrun.admin.failing_nodes import Charge, FailingNode, failing_nodes
from clusterrun.admin.usage_totals import Totals, stretches, total, totals_by
from clusterrun.cli import output
from clusterrun.cli.views import usage_folder
from clusterrun.cli.views.usage_folder import WIDEST_CELL
from clusterrun.cli.views.usage_metrics import usage_metrics
from clusterrun.errors import BadInput
from clusterrun.probe.durations import parse_duration
from clusterrun.records.idling import WASTE
from clusterrun.runs.usage.reading import read_folder
from clusterrun.spec.cluster import Cluster

_MOST_NODES = 10
_MOST_CHARGES = 3  # against each


def print_usage(cluster: Cluster, *, since: str | None, by: str, form: str) -> None:
    start = 0.0 if since is None else _parse_since(since)
    with usage_folder.opened(cluster) as folder:
        contents = read_folder(folder, since=start)
        held = stretches(contents)
    groups = totals_by(held, by)
    nodes = failing_nodes(contents)
    if form == "prometheus":
        output.print_file(usage_metrics(by, groups, nodes, contents.skipped))
        return
    whole = total(held)
    if form == "json":
        report = {
            "version": 1,
            "by": by,
            "total": whole,
            "groups": [{"name": name, **vars(totals)} for name, totals in groups.items()],
            "failing_nodes": nodes,
            "skipped_files": contents.skipped,
        }
        print(json.dumps(report, default=vars))
        return

    rows = [*((output.cut(name, WIDEST_CELL), totals) for name, totals in groups.items()), ("total", whole)]
    if held:
        print(_totals_table(by, rows))
    elif not nodes:
        print(f"{folder} holds no summaries{f' since {since}' if since else ''}.")
    if any(whole.gpu_hours_wasted.values()):
        print(f"\nGPU-hours without training:\n{_waste_table(by, rows, whole.gpu_hours_wasted)}")
    if nodes:
        print(f"\n{_nodes_table(nodes)}\n\n{_evidence(nodes[:_MOST_NODES])}")
    usage_folder.mention_skipped(contents.skipped)


def _parse_since(text: str) -> float:
    """The Unix time that `--since` names: a duration ago, or a date in ISO 8601."""
    with contextlib.suppress(ValueError, OverflowError):
        if text[-1:].isalpha() and not text.endswith("Z"):
            return time.time() - parse_duration(text)
        return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    raise BadInput(f"--since is {text!r}, which is not a moment.\nWrite a duration like 7d, or a date like 2026-01-31.")


def _totals_table(by: str, groups: Sequence[tuple[str, Totals]]) -> str:
    heading = by.upper(), "RUNS", "ATTEMPTS", "HANGS", "RECOVERIES", "GPU-HOURS", "LOST", "UTILISATION"
    rows = [
        (name, t.runs, t.attempts, t.hangs, t.recoveries, _hours(t.gpu_hours), _hours(t.gpu_hours_lost), _busy(t))
        for name, t in groups
    ]
    return "\n".join(output.columns([heading, *rows]))


def _busy(totals: Totals) -> str:
    """The utilisation, and how much of the time it stands for, where that is not nearly all."""
    text = usage_folder.percent(totals.utilisation)
    if totals.utilisation is not None and totals.gpu_hours_measured < 0.9 * totals.gpu_hours:
        text += f" (seen for {totals.gpu_hours_measured / totals.gpu_hours:.0%} of the time)"
    return text


def _waste_table(by: str, groups: Sequence[tuple[str, Totals]], in_all: Mapping[str, float]) -> str:
    """The costliest reason comes first. Those that never came up are left out."""
    reasons = sorted((reason for reason in WASTE if in_all[reason]), key=lambda reason: -in_all[reason])
    heading = by.upper(), *(usage_folder.reason_in_words(reason).upper() for reason in reasons)
    rows = [(name, *(_hours(t.gpu_hours_wasted[reason]) for reason in reasons)) for name, t in groups]
    return "\n".join(output.columns([heading, *rows]))


def _hours(hours: float) -> str:
    return "<0.1" if 0 < hours < 0.05 else f"{hours:.1f}"


def _nodes_table(nodes: Sequence[FailingNode]) -> str:
    rows = [
        (output.cut(n.node, WIDEST_CELL), n.blamed, n.attempts, n.users, output.cut(", ".join(n.causes), 80))
        for n in nodes[:_MOST_NODES]
    ]
    lines = output.columns([("FAILING NODE", "BLAMED", "ATTEMPTS", "USERS", "CAUSES"), *rows])
    if rest := nodes[_MOST_NODES:]:
        lines.append(f"and {len(rest)} more, which --json lists.")
    return "\n".join(lines)


def _evidence(nodes: Sequence[FailingNode]) -> str:
    lines = []
    for each in nodes:
        for charge in each.blame[:_MOST_CHARGES]:
            lines.append(f"{each.node}: {_charge_in_words(charge)}")
            lines += [f"    {line}" for line in charge.evidence]
        if rest := each.blame[_MOST_CHARGES:]:
            lines.append(f"{each.node}: and {len(rest)} earlier, which --json lists.")
    return "\n".join(lines)


def _charge_in_words(charge: Charge) -> str:
    what = charge.cause or "blamed"
    if charge.withdrawn:
        what += " (withdrawn)"
    elif charge.confirmed is False:
        what += " (suspected)"
    whose = f"job {charge.job_id}" if charge.job_id else "a job"
    return f"{what} in {whose} of {charge.user}, {time.strftime('%F %R', time.localtime(charge.time))}"
