"""The nodes that a new run keeps away from, because its owner's recent runs found them faulty.

It reads the journals of those runs, and nothing else. So no file of another user has a say in where a job goes.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence

from clusterrun.backends.errors import Refused
from clusterrun.backends.slurm.sbatch_input import target_cluster
from clusterrun.errors import BadInput
from clusterrun.records.events import NodesAvoided
from clusterrun.rules.bad_nodes import MOST_AVOIDED, REMEMBERED_SECONDS, Blame, confirmed_blame
from clusterrun.runs import registry
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.spec.plan import Plan

_MOST_RUNS_READ = 200


def nodes_to_avoid(plan: Plan, script: str, runs: Sequence[RunStatus]) -> NodesAvoided | None:
    """None also for a job that chooses its nodes, or does without checks of them."""
    if plan.local or not plan.job.recovery.check_nodes or (plan.site.sbatch | plan.job.sbatch).get("nodelist"):
        return None
    try:
        cluster = target_cluster(os.environ, script)
    except Refused:
        return None  # sbatch is not reached either
    since = time.time() - REMEMBERED_SECONDS
    found: list[tuple[Blame, str]] = []
    for run in runs:
        if run.cluster == cluster and not run.local:
            found += [(blame, run.id) for blame in confirmed_blame(run.history) if blame.time >= since]
    found.sort(key=lambda each: each[0].time)
    reasons = {blame.node: f"{blame.node} {blame.why} in {run_id}" for blame, run_id in found}
    if not (nodes := tuple(reasons)[-MOST_AVOIDED:]):
        return None
    listed = "; ".join(reasons[node] for node in nodes)
    return NodesAvoided(nodes, f"This run avoids nodes that your runs found faulty in the last day: {listed}.")


def recent_runs() -> list[RunStatus]:
    """The user's own, as far as they may have blamed a node lately."""
    since = time.time() - REMEMBERED_SECONDS
    runs = []
    for run in registry.latest_runs(_MOST_RUNS_READ):
        with contextlib.suppress(OSError, BadInput):
            if run.journal.stat().st_mtime >= since and run.is_own():  # the time only spares the reading of old ones
                runs.append(Journal(run).status())
    return runs
