"""`cluster usage --format prometheus`.

All are gauges and none is a counter: a sum falls when old files are deleted, or pass out of `--since`.
"""

from collections.abc import Callable, Mapping, Sequence

from clusterrun.admin.failing_nodes import FailingNode
from clusterrun.admin.usage_totals import Totals
from clusterrun.cli.views.prometheus import gauge, ratio


def _seconds(hours: float) -> float:
    return round(3600 * hours, 2)


_OF_A_GROUP: dict[str, tuple[str, Callable[[Totals], float | None]]] = {
    "runs": ("Runs that held an allocation.", lambda t: t.runs),
    "attempts": ("Attempts that have ended.", lambda t: t.attempts),
    "hangs": ("Attempts that hung.", lambda t: t.hangs),
    "recoveries": ("Attempts that a restart, a shrink or an exclusion followed.", lambda t: t.recoveries),
    "gpu_seconds": ("GPU time held.", lambda t: _seconds(t.gpu_hours)),
    "lost_gpu_seconds": ("GPU time whose work was not kept.", lambda t: _seconds(t.gpu_hours_lost)),
    "measured_gpu_seconds": ("GPU time whose utilisation is known.", lambda t: _seconds(t.gpu_hours_measured)),
    "gpu_utilisation_ratio": ("Mean utilisation in the measured time.", lambda t: ratio(t.utilisation)),
}


def usage_metrics(by: str, groups: Mapping[str, Totals], nodes: Sequence[FailingNode], skipped: int) -> str:
    metrics = [
        gauge(f"usage_{name}", meaning, (({by: group}, value_of(totals)) for group, totals in groups.items()))
        for name, (meaning, value_of) in _OF_A_GROUP.items()
    ]
    waste = (
        ({by: group, "reason": reason}, _seconds(hours))
        for group, totals in groups.items()
        for reason, hours in totals.gpu_hours_wasted.items()
    )
    metrics += [
        gauge("usage_wasted_gpu_seconds", "GPU time without training, by reason.", waste),
        gauge("node_blames", "How often runs blamed the node.", (({"node": n.node}, n.blamed) for n in nodes)),
        gauge("node_blaming_users", "Users whose runs blamed the node.", (({"node": n.node}, n.users) for n in nodes)),
        gauge("usage_skipped_files", "Files that could not be trusted or read.", [({}, skipped)]),
    ]
    return "".join(metrics)
