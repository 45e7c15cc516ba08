"""The environment and the arguments that a task's program starts with."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from clusterrun.probe.slot import CHANNEL_VARIABLE, JOB_VARIABLE
from clusterrun.runs.code import bash_scripts
from clusterrun.runs.layout import CodeDir
from clusterrun.runs.live.orders import Launch
from clusterrun.spec.shell.placeholders import command_argv, fill_text

# What an enclosing run or launcher may have left behind.
_STALE = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    *("PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"),
    "TORCHELASTIC_USE_AGENT_STORE",  # with it, rank 0 would wait for a store instead of hosting one
)
_STALE_PREFIXES = (
    "SUBMITIT_",
    "CLUSTERRUN_BATCH_",
    "CLUSTERRUN_ACCUMULATION",
    "CLUSTERRUN_CHECKPOINT_",
    "CLUSTERRUN_CODE_",
)


def program_argv(launch: Launch, task: int) -> list[str]:
    return command_argv(launch.command, _placeholders(launch, task), launch.resume_args)


def program_environment(
    launch: Launch, task: int, inherited: Mapping[str, str], *, channel: Path, probe: Path
) -> dict[str, str]:
    """For a program on the host."""
    env = job_environment(launch, task, inherited, channel=channel)
    if launch.snapshot:
        env |= bash_scripts.variables(CodeDir(Path(launch.snapshot)), env)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(probe), env.get("PYTHONPATH")]))
    # Last, so that `python` means ours only where the user's environment has none.
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    return env


def job_environment(launch: Launch, task: int, inherited: Mapping[str, str], *, channel: Path) -> dict[str, str]:
    """What is the same on the host and in a container: all but the search paths, and bash's start-up file."""
    env = {k: v for k, v in inherited.items() if k not in _STALE and not k.startswith(_STALE_PREFIXES)}
    env.setdefault("PYTHONUNBUFFERED", "1")  # a hung program never flushes
    if launch.supervisor_pid and len(launch.nodes) * launch.tasks_per_node > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does: here nothing else divides the cores
    env |= given_variables(launch, task)
    env[CHANNEL_VARIABLE] = str(channel)
    env[JOB_VARIABLE] = inherited.get("SLURM_JOB_ID", "none")
    env["PWD"] = launch.workdir
    return env


def given_variables(launch: Launch, task: int) -> dict[str, str]:
    """Those that the job, the cluster file and clusterrun set for the program."""
    of_the_user = {name: fill_text(value, _placeholders(launch, task)) for name, value in launch.user_env.items()}
    return of_the_user | launch.env | _rank_variables(launch, task)


def _placeholders(launch: Launch, task: int) -> dict[str, str]:
    return launch.placeholders | {"node_rank": str(task // launch.tasks_per_node)}


def _rank_variables(launch: Launch, task: int) -> dict[str, str]:
    node_rank, local_rank = divmod(task, launch.tasks_per_node)
    if launch.makes_own_ranks:
        return {
            "PET_NNODES": str(len(launch.nodes)),
            "PET_NODE_RANK": str(node_rank),
            "NODE_RANK": str(node_rank),  # Lightning's name for it
            "PET_MASTER_ADDR": launch.env["MASTER_ADDR"],
            "PET_MASTER_PORT": launch.env["MASTER_PORT"],
            "SLURM_JOB_NAME": "bash",  # or Lightning leaves the making of ranks to SLURM
        }
    return {
        "RANK": str(task),
        "LOCAL_RANK": str(local_rank),
        "GROUP_RANK": str(node_rank),
        "WORLD_SIZE": str(len(launch.nodes) * launch.tasks_per_node),
        "LOCAL_WORLD_SIZE": str(launch.tasks_per_node),
        "TORCHELASTIC_RUN_ID": launch.run_key,  # also keeps Lightning from requeueing by itself
    }
