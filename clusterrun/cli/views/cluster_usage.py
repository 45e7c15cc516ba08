"""`cluster usage`: the runs' summaries, added up."""

import contextlib
import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from clusterrun.admin.usage_totals import FailingNode, Totals, failing_nodes, total, totals_by
from clusterrun.cli import formatting, output
from clusterrun.errors import BadInput
from clusterrun.probe.durations import parse_duration
from clusterrun.runs.usage import read_records
from clusterrun.spec.cluster import Cluster

_MOST_NODES = 10


def print_usage(cluster: Cluster, *, since: str | None, by: str, as_json: bool) -> None:
    start = 0.0 if since is None else _parse_since(since)
    folder = cluster.usage_dir
    if not folder:
        raise BadInput(
            "No cluster file sets usage_dir, so runs leave no summaries.\n"
            "Create a shared folder with `install -d -m 1777 FOLDER`, and add `usage_dir: FOLDER` to the cluster file."
        )
    try:
        records, skipped = read_records(Path(folder), start)
    except OSError as error:
        raise BadInput(f"usage_dir is {folder}: {error.strerror}.\nRun `clusterrun cluster check`.") from None

    groups = totals_by(records, by)
    whole = total(records)
    nodes = failing_nodes(records)
    if as_json:
        report = {
            "version": 1,
            "by": by,
            "total": asdict(whole),
            "groups": [{"name": name, **asdict(totals)} for name, totals in groups.items()],
            "failing_nodes": list(map(asdict, nodes)),
            "skipped_files": skipped,
        }
        print(json.dumps(report))
        return
    if records:
        print(_totals_table(by, groups, whole))
    else:
        print(f"{folder} holds no summaries{f' since {since}' if since else ''}.")
    if nodes:
        print(f"\n{_nodes_table(nodes)}")
    if skipped:
        why = "not a summary, or writable by others than its owner"
        print(f"Skipped {formatting.count(skipped, 'file')}: {why}.", file=sys.stderr)


def _parse_since(text: str) -> float:
    """The Unix time that `--since` names: a duration ago, or a date in ISO 8601."""
    with contextlib.suppress(ValueError, OverflowError):
        if text[-1:].isalpha() and not text.endswith("Z"):
            return time.time() - parse_duration(text)
        return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
    raise BadInput(f"--since is {text!r}, which is not a moment.\nWrite a duration like 7d, or a date like 2026-01-31.")


def _totals_table(by: str, groups: Mapping[str, Totals], whole: Totals) -> str:
    heading = by.upper(), "RUNS", "ATTEMPTS", "HANGS", "RECOVERIES", "GPU-HOURS", "LOST"
    rows = [
        (name, t.runs, t.attempts, t.hangs, t.recoveries, f"{t.gpu_hours:.1f}", f"{t.gpu_hours_lost:.1f}")
        for name, t in (*groups.items(), ("total", whole))
    ]
    return "\n".join(output.columns([heading, *rows]))


def _nodes_table(nodes: Sequence[FailingNode]) -> str:
    rows = [(each.node, each.blamed, each.attempts, each.users, ", ".join(each.causes)) for each in nodes]
    lines = output.columns([("FAILING NODE", "BLAMED", "ATTEMPTS", "USERS", "CAUSES"), *rows[:_MOST_NODES]])
    if rest := rows[_MOST_NODES:]:
        lines.append(f"and {len(rest)} more, which --json lists.")
    return "\n".join(lines)
