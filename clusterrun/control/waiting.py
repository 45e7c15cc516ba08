"""`submit --after`: what the state of the earlier run means for the one that waits for it.

SLURM's dependencies know jobs, and a run may span many. So the waiting job depends on the end of the earlier run's
present job, and `gate.py` then looks at that run itself.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from clusterrun.backends.errors import Refused
from clusterrun.backends.slurm.sbatch_input import target_cluster
from clusterrun.control.lookup import read_status
from clusterrun.errors import BadInput
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.events import WaitsFor
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import state_sentence
from clusterrun.runs.layout import RunDir

if TYPE_CHECKING:
    from clusterrun.spec.plan import Plan


def folder_of(awaited: WaitsFor) -> RunDir:
    return RunDir(Path(awaited.run_dir), awaited.id)


def job_to_wait_for(awaited: WaitsFor | None) -> str | None:
    """The SLURM job that the awaited run has now. None where there is nothing to wait for."""
    earlier = read_status(folder_of(awaited)) if awaited else None
    return earlier.slurm_job_id if earlier and not earlier.state.final else None


def why_in_vain(earlier: RunStatus) -> Diagnosis | None:
    """Why to wait for this run no longer, though it has not completed."""
    if earlier.state in (State.PENDING, State.RUNNING, State.COMPLETED):
        return None
    first_line = earlier.reason.partition("\n")[0].removesuffix(":")
    sentence = state_sentence(f"the run that it waits for, {earlier.id},", earlier.state, first_line)
    return Diagnosis(Cause.ERROR, sentence.removesuffix("."))


def require_can_wait(earlier: RunStatus, plan: Plan, script: str) -> None:
    """Raises BadInput unless a run with this plan and script can wait for `earlier`, which has not completed."""
    if earlier.state not in (State.PENDING, State.RUNNING):
        remedy = f" Resume it first: clusterrun resume {earlier.id}" if earlier.state.final else ""
        raise BadInput(f"{state_sentence(earlier.id, earlier.state)} A run that waits for it can't start.{remedy}")
    if plan.local:
        return
    if earlier.local:
        raise BadInput(f"{earlier.id} is a local run, which a SLURM job can't wait for. Use `clusterrun wait` first.")
    if "dependency" in plan.site.forbid:
        raise BadInput("--after needs --dependency, which the cluster file forbids. Use `clusterrun wait` first.")
    if (plan.site.sbatch | plan.job.sbatch).get("dependency"):
        raise BadInput("--after takes the place of sbatch.dependency. Keep one of the two.")
    try:
        cluster = target_cluster(os.environ, script)
    except Refused as refusal:
        raise BadInput(str(refusal)) from None
    if cluster and earlier.cluster and cluster != earlier.cluster:
        raise BadInput(f"{earlier.id} is on the cluster {earlier.cluster}, and a job on {cluster} can't wait for it.")
