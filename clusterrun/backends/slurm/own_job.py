"""The job that `clusterrun run` finds itself in: the user's own sbatch script, `salloc` or `srun --pty`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from clusterrun.backends.errors import Refused, with_second_try
from clusterrun.backends.slurm.clusters import configured_cluster, directed_to, enclosing_cluster, is_remote
from clusterrun.backends.slurm.commands import run_slurm
from clusterrun.backends.slurm.task_layout import tasks_on_nodes

_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?(?::|\(CNT:)(\d+)(?![\w.:-])")


@dataclass(frozen=True)
class OwnJob:
    id: str
    cluster: str | None
    restarts: int
    partition: str
    workdir: str
    time_limit: str | None
    nodes: int
    gpus: frozenset[int]  # on a node; several where the nodes differ
    tasks: frozenset[int]  # likewise; empty where the job asked for no number
    is_batch: bool
    can_requeue: bool
    array_index: str = ""
    qos: str = ""
    asked_for_gpus_by_node: bool = True  # and not by job or task, or by having whole nodes
    gpu_binding: str = ""  # as for --gpu-bind
    gpus_per_task: str = ""  # as the job asked, such as a100:1
    is_heterogeneous: bool = False


def id_of_job(env: Mapping[str, str]) -> str:
    """A task of an array goes by ARRAY_INDEX. Its SLURM_JOB_ID may be the array's, which would requeue them all."""
    if "SLURM_ARRAY_JOB_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def own_job() -> OwnJob | None:
    """None outside a job. Raises SchedulerError."""
    if not os.environ.get("SLURM_JOB_ID"):
        return None
    job_id = os.environ["SLURM_JOB_ID"]
    if job_id == os.environ.get("SLURM_ARRAY_JOB_ID"):  # that would list all the array's tasks
        job_id = id_of_job(os.environ)
    cluster = enclosing_cluster() or configured_cluster()
    env = directed_to(cluster if is_remote(cluster) else None)
    listing = with_second_try(lambda: run_slurm("scontrol", "--details", "show", "job", job_id, env=env))
    return parse_job(listing, os.environ, cluster)


def parse_job(listing: str, env: Mapping[str, str], cluster: str | None) -> OwnJob:
    """From `scontrol --details show job`. Raises Refused for a job that is not running."""
    job_id = id_of_job(env) if re.match(r"JobId=\d+ ArrayJobId=", listing) else env["SLURM_JOB_ID"]
    details = listing.partition("\n")[2]  # the first line ends in the job's name, which is any text

    def field(name: str, value: str = r"\S*") -> str:
        found = re.search(rf"(?<!\S){name}=({value})", details)
        return found[1] if found else ""

    if (state := field("JobState")) != "RUNNING":
        raise Refused(f"job {job_id} is {state.lower() or 'not known'}")
    is_batch = field("BatchFlag") != "0"
    return OwnJob(
        id=job_id,
        cluster=cluster,
        restarts=int(field("Restarts", r"\d+")),
        partition=field("Partition"),
        workdir=field("WorkDir", ".*"),
        time_limit=limit if (limit := field("TimeLimit"))[:1].isdigit() else None,
        nodes=int(field("NumNodes", r"\d+")),
        gpus=frozenset(map(_gpus_in, re.findall(r"(?m)^\s*Nodes=\S+ CPU_IDs=.* GRES=(.*)", details))),
        tasks=frozenset(tasks_on_nodes(env)),
        is_batch=is_batch,
        can_requeue=is_batch and field("Requeue") == "1",
        array_index=env.get("SLURM_ARRAY_TASK_ID", ""),
        qos=field("QOS"),
        asked_for_gpus_by_node=set(re.findall(r"(?<!\S)TresPer(\w+)=\S*gpu", details)) == {"Node"},
        gpu_binding=_gpu_binding(env),
        gpus_per_task=env.get("SLURM_GPUS_PER_TASK", ""),
        is_heterogeneous=bool(re.match(r"JobId=\d+ HetJobId=", listing)),
    )


def with_own_identity(env: Mapping[str, str], own: OwnJob) -> dict[str, str]:
    """`env`, as it tells of this job alone.

    SLURM sets the array's id and the count of restarts only for a job that has them. Any other keeps the values of the
    job that submitted it, and would be taken for that job's task, or for an allocation that it has not had yet.
    """
    own_env = {name: value for name, value in env.items() if name != "SLURM_RESTART_COUNT"}
    if own.restarts:
        own_env["SLURM_RESTART_COUNT"] = str(own.restarts)
    if own.id == env["SLURM_JOB_ID"]:
        own_env.pop("SLURM_ARRAY_JOB_ID", None)
    return own_env


def _gpu_binding(env: Mapping[str, str]) -> str:
    if binding := env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND", "").partition("gpu:")[2]:
        return binding
    return f"single:{env['SLURM_NTASKS_PER_GPU']}" if "SLURM_NTASKS_PER_GPU" in env else ""


def _gpus_in(gres: str) -> int:
    """From a node's resources, such as `gpu:a100:4(IDX:0-3),nvme:1`."""
    return sum(map(int, _GPUS.findall(gres)))
