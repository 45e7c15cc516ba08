"""The plan for `clusterrun run`: from the command line, an optional job file, and the allocation that is there."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clusterrun.backends.slurm.own_job import OwnJob
from clusterrun.errors import BadInput
from clusterrun.spec.checks.launchers import makes_own_ranks
from clusterrun.spec.cluster import Cluster, Partition
from clusterrun.spec.cluster_files import load_cluster
from clusterrun.spec.job import Job
from clusterrun.spec.plan import Plan, make_plan
from clusterrun.spec.reading.documents import Document, apply_overrides, read_document
from clusterrun.spec.reading.validation import validate
from clusterrun.spec.rules import entries_for, held_to, with_health_checks_of
from clusterrun.spec.shell.placeholders import code_of

_NO_JOB_FILE = Path("clusterrun run")  # stands where a message would name the file
# The rest of a partition's entry says how to ask for nodes and how to set them up, which the user's script has done.
_KEPT_OF_A_PARTITION = {"env", "container", "srun_args", "master_addr", "health_check", "health_check_timeout"}


def read_job(job_file: Path | None, overrides: Sequence[str], command: Sequence[str]) -> Document:
    """The job as the user gave it. A `command` takes the place of the file's, and runs where it was typed."""
    document = read_document(job_file, example="command: python train.py") if job_file else Document(_NO_JOB_FILE, {})
    if command:
        _require_a_program(command[0])
        data = {"workdir": str(Path.cwd())} | document.data | {"command": list(command)}
        if not job_file:
            data["name"] = next((Path(word).stem for word in command if word.endswith(".py")), Path(command[0]).stem)
        document = replace(document, data=data, overridden=(("command",),))
    document = apply_overrides(document, overrides)
    if "command" not in document.data:
        raise BadInput("There is no command to run.\nWrite it after `--`, as in `clusterrun run -- python train.py`.")
    if "launch" not in document.data and makes_own_ranks(code_of(validate(Job, document).command)):
        document = replace(document, data=document.data | {"launch": "self"})
    return document


def local_plan(document: Document) -> Plan:
    return make_plan(document, load_cluster(), local=True)


def plan_inside(own: OwnJob, document: Document) -> Plan:
    """The job's plan, with the nodes, GPUs and time limit of the allocation. Raises BadInput."""
    if own.is_heterogeneous:  # squeue lists it under other ids, so its run would be taken for one that has no job
        raise BadInput(f"Job {own.id} is heterogeneous, which clusterrun can't follow.\nAsk for one kind of node.")
    written = validate(Job, document)
    _require_a_route(own, written)
    resources = _resources(own, written)
    data = document.data | {"resources": resources, "sbatch": {}}
    plan = make_plan(replace(document, data=data), _as_a_guest(load_cluster(), own), local=False, allocated=True)
    plan = _with_the_scripts_binding(plan, own)
    return plan.model_copy(update={"warnings": (*plan.warnings, *_warnings(own, written, plan.job))})


def _require_a_program(word: str) -> None:
    """torchrun takes a script, and a shell takes assignments. Neither is something to start."""
    if word.endswith(".py") and not shutil.which(word):
        raise BadInput(f"{word} is not a program that can be started.\nWrite `-- python {word}`.")
    if re.match(r"[A-Za-z_]\w*=", word):
        raise BadInput(f"The command begins with {word}, which only a shell reads.\nPut it before `clusterrun run`.")


def _require_a_route(own: OwnJob, job: Job) -> None:
    if job.recovery.via == "resubmit":
        raise BadInput("recovery.via is resubmit, but clusterrun can't submit your own script.\nLeave the key out.")
    if job.recovery.via == "requeue" and not own.can_requeue:
        remedy = "Add `#SBATCH --requeue`, or leave the key out." if own.is_batch else "Leave the key out."
        raise BadInput(f"recovery.via is requeue, but job {own.id} can't be requeued.\n{remedy}")


def _resources(own: OwnJob, job: Job) -> dict[str, Any]:
    """Nodes and time are the allocation's. The job may choose its ranks, and say how many GPUs they are to use."""
    asked = job.resources
    gpus = asked.gpus_per_node
    if "gpus_per_node" not in asked.model_fields_set:
        gpus = _on_every_node(own.gpus, "GPUs", "gpus_per_node")
    if any(own.gpus) and min(own.gpus) < gpus:
        raise BadInput(f"resources.gpus_per_node is {gpus}, but job {own.id} has {min(own.gpus)}.\nLeave the key out.")
    tasks = asked.tasks_per_node
    # One task on a node is what a script for torchrun asks for, and says nothing of the ranks.
    if tasks is None and max(own.tasks, default=1) > 1:
        tasks = _on_every_node(own.tasks, "tasks", "tasks_per_node")
    found = {
        "partition": own.partition,
        "nodes": own.nodes,
        "gpus_per_node": gpus,
        "tasks_per_node": tasks,
        "time": own.time_limit,
    }
    return {key: str(value) for key, value in found.items() if value is not None}


def _on_every_node(amounts: frozenset[int], what: str, key: str) -> int:
    if len(amounts) > 1:
        raise BadInput(
            f"The job's nodes have from {min(amounts)} to {max(amounts)} {what}, and clusterrun starts the same on "
            f"each.\nAsk SLURM for them per node, or pass resources.{key}={min(amounts)}."
        )
    return min(amounts, default=0)


def _as_a_guest(cluster: Cluster, own: OwnJob) -> Cluster:
    """The cluster file as it bears on a job that is running already. Its policy holds in full."""
    entry = _entry_of(cluster, own)
    kept = {key: getattr(entry, key) for key in _KEPT_OF_A_PARTITION}
    kept["env"] = {name: value for name, value in entry.env.items() if name not in os.environ}  # the script's own win

    possible = ("relaunch", "requeue") if own.can_requeue else ("relaunch",)
    routes = tuple(route for route in entry.policy.routes if route in possible)
    kept["policy"] = entry.policy.model_copy(update={"routes": routes})
    if own.gpus_per_task or own.gpu_binding or not own.asked_for_gpus_by_node:
        kept["gpu_request"] = "none"  # the job's request is of no use to our steps, which must make their own
    partition = Partition().model_copy(update=kept | {"slurm_partition": own.partition})
    return cluster.model_copy(update={"partitions": {own.partition: partition}})


def _entry_of(cluster: Cluster, own: OwnJob) -> Partition:
    """The entry for the job's partition. Of several, those with the job's QOS count, and their tightest rules hold."""
    entries = entries_for(cluster, [own.partition])
    with_its_qos = [entry for entry in entries if entry.sbatch.get("qos") == own.qos]
    with_no_qos = [entry for entry in entries if not entry.sbatch.get("qos")]
    entries = with_its_qos or with_no_qos or entries
    return with_health_checks_of(held_to(entries[0], entries), entries)


def _with_the_scripts_binding(plan: Plan, own: OwnJob) -> Plan:
    """Ranks that are the job's own tasks keep its binding: the program may rely on seeing only its own GPU."""
    if own.tasks != {plan.job.tasks_per_node}:
        return plan
    site = plan.site
    if own.gpus_per_task:
        site = site.model_copy(update={"srun_args": (f"--gpus-per-task={own.gpus_per_task}", *site.srun_args)})
    elif own.gpu_binding:
        site = site.model_copy(update={"sbatch": {"gpu-bind": own.gpu_binding}})
    return plan.model_copy(update={"site": site})


def _warnings(own: OwnJob, written: Job, job: Job) -> list[str]:
    found = []
    if "nodes" in written.resources.model_fields_set and written.resources.nodes != own.nodes:
        found.append(f"resources.nodes is {written.resources.nodes}, but the run takes the job's {own.nodes}.")
    chose_its_ranks = written.resources.tasks_per_node or "launch" in written.model_fields_set
    if own.tasks == {1} and job.tasks_per_node > 1 and not chose_its_ranks:
        found.append(
            f"The job has one task on a node, and {job.tasks_per_node} GPUs. clusterrun starts a rank for each GPU, as "
            "torchrun would. If the program uses them all by itself, as with DataParallel, pass launch=self."
        )
    return found
