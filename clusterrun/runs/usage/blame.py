"""Tells the site's admins of nodes that failed a check."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.usage.evidence import of_check
from clusterrun.runs.usage.formats import BLAME, Blame, public_id
from clusterrun.runs.usage.writing import dated_name, publish, within_limit


def record_blame(
    usage_dir: Path | None,
    run: RunStatus,
    nodes: Sequence[str],
    check: str,
    evidence: Sequence[str],
    *,
    withdrawn: bool = False,
) -> None:
    """Record that the nodes failed the check, whose name is a word such as `health_check`.

    `evidence` is the check's output, and must hold nothing of the user's program. Its last lines are kept, without
    their paths. With `withdrawn`, the run takes back its earlier blame of these nodes, as when the check proves wrong.
    Admins still see the evidence, but it counts against no node.

    It never raises, and waits at most two seconds for a slow folder.
    """
    if usage_dir is None or not nodes:
        return

    def write() -> None:
        shown = of_check(evidence, private=[str(run.run_dir), run.id])
        blame = Blame(public_id(run), run.slurm_job_id, tuple(nodes), check, shown, withdrawn)
        publish(usage_dir / dated_name(BLAME), blame)

    within_limit(write)
