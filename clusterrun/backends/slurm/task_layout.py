"""The variables by which a job tells `srun` how to lay out its tasks, for steps that need another layout."""

from __future__ import annotations

import re
from collections.abc import Mapping

# srun takes each of these as an option. From 23.11 it refuses a step for which two of them disagree.
_FOR_EACH_TASK = (
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_SOCKET",
)


def cpus_on_nodes(env: Mapping[str, str]) -> list[int]:
    return _for_each_node(env.get("SLURM_JOB_CPUS_PER_NODE", "1"))


def tasks_on_nodes(env: Mapping[str, str]) -> list[int]:
    """Empty where the job asked for no number of tasks: SLURM then reports its CPUs in their place.

    A job that was submitted from within another, as from `srun --pty bash`, inherits that one's numbers.
    """
    tasks = _for_each_node(env.get("SLURM_TASKS_PER_NODE", ""))
    in_all = str(sum(tasks)) == env.get("SLURM_NTASKS")
    on_a_node = str(max(tasks, default=0)) == env.get("SLURM_NTASKS_PER_NODE")
    return tasks if in_all or on_a_node else []


def without_task_layout(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _FOR_EACH_TASK}


def divided_among(tasks_per_node: int, env: Mapping[str, str]) -> dict[str, str]:
    """`env`, for steps that share each node's CPUs among that many tasks, however many the job asked for."""
    if set(tasks_on_nodes(env)) == {tasks_per_node}:
        return dict(env)
    share = min(cpus_on_nodes(env)) // tasks_per_node
    layout = {"SLURM_CPUS_PER_TASK": str(share)} if share else {"SLURM_OVERCOMMIT": "1"}
    return without_task_layout(env) | layout


def _for_each_node(text: str) -> list[int]:
    """From SLURM's short form, in which `4(x2),8` stands for 4, 4 and 8."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(amount) for amount, nodes in groups for _ in range(int(nodes or 1))]
