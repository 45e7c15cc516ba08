"""Turns a script's directives and launch line into `resources`, `launch` and `sbatch`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clusterrun.importer.launch_line import LaunchLine
from clusterrun.spec.sbatch.directives import RESERVED, to_directive
from clusterrun.spec.sbatch.header import Notes, Option
from clusterrun.spec.sbatch.options import NEEDS_VALUE
from clusterrun.spec.shell.statements import RANK_MAKERS

_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task")
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task")
_RESOURCE_KEYS = {"partition": "partition", "mem": "memory", "time": "time"}  # their values carry over as they are
_RANK_MAKER = re.compile(rf"\b({RANK_MAKERS})\b")


@dataclass(frozen=True)
class _Shape:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int


def convert_resources(
    options: Mapping[str, Option], launch: LaunchLine, setup: str, line: int, notes: Notes
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The values of the job's `launch`, `resources` and `sbatch`. `line` is the number of the launch line."""
    counts, resources, sbatch = _sort_options(options, notes)
    srun_counts = _counts_for_srun(counts, launch)
    allocated = _shape(counts, line, notes)
    nodes = allocated.nodes
    gpus = allocated.gpus_per_node
    if srun_counts.get("nodes", nodes) != nodes:
        notes.add(line, f"srun used {srun_counts['nodes']} of the {nodes} nodes; the command will run on all of them.")

    # Without srun, the script ran one copy of the command, which had all the CPUs of its node.
    tasks = 1
    cpus_per_node = allocated.tasks_per_node * counts.get("cpus-per-task", 1)
    if launch.by_srun:
        tasks = _shape(srun_counts, line, notes).tasks_per_node
        if "cpus-per-task" in srun_counts:
            cpus_per_node = tasks * srun_counts["cpus-per-task"]

    style = "ranks"
    ranks = tasks
    has_room_for_ranks = gpus > 1 or allocated.tasks_per_node > 1
    if launch.torchrun_ranks is not None:
        ranks = _torchrun_ranks(launch.torchrun_ranks, gpus, setup, line, notes)
    elif tasks == 1 and (has_room_for_ranks or _RANK_MAKER.search(f"{setup}\n{launch.command}")):
        style = "self"
        notes.add(line, "`launch: self` keeps one copy of the command on a node, which has all of its GPUs and CPUs.")
    if nodes > 1 and not launch.by_srun:
        notes.add(line, f"without srun, this ran on the first node alone; it will now run on each of the {nodes}.")

    # In the order of the job file. A key whose default says the same is None, and is left out.
    needs_cpus = "cpus-per-gpu" not in sbatch and (cpus_per_node > ranks or "cpus-per-task" in srun_counts)
    ordered = {
        "partition": resources.pop("partition", None),
        "nodes": nodes if nodes > 1 or "nodes" in counts else None,
        "gpus_per_node": gpus or None,
        "gpu_type": resources.pop("gpu_type", None),
        "tasks_per_node": ranks if style == "ranks" and ranks != (gpus or 1) else None,
        "cpus_per_task": max(1, cpus_per_node // ranks) if needs_cpus else None,
        **resources,
    }
    return style, {key: value for key, value in ordered.items() if value is not None}, sbatch


def _counts_for_srun(counts: Mapping[str, int], launch: LaunchLine) -> dict[str, int]:
    """The directives' counts, overridden by srun's. Its number of tasks replaces every way of giving one."""
    inherited = dict(counts)
    if "ntasks" in launch.srun_options or "ntasks-per-node" in launch.srun_options:
        inherited = {name: count for name, count in counts.items() if not name.startswith("ntasks")}
    return inherited | {name: max(1, int(value)) for name, value in launch.srun_options.items()}


def _sort_options(options: Mapping[str, Option], notes: Notes) -> tuple[dict[str, int], dict[str, Any], dict[str, Any]]:
    """Sorts the directives into counts of nodes, tasks, CPUs and GPUs; keys of `resources`; and keys of `sbatch`."""
    counts: dict[str, int] = {}
    resources: dict[str, Any] = {}
    sbatch: dict[str, Any] = {}

    def count_gpus(name: str, text: str) -> bool:
        """Records a request like `4`, `a100` or `a100:4`. Returns whether the text was one."""
        match = re.fullmatch(r"([0-9]{1,9})|([\w.-]+?)(?::([0-9]{1,9}))?", text)
        if not match:
            return False
        bare_count, gpu_type, count_of_type = match.groups()
        counts[name] = int(bare_count or count_of_type or 1)
        if gpu_type:
            resources["gpu_type"] = gpu_type
        return True

    for name, option in options.items():
        value = option.value or ""
        if name in _COUNTS and (match := re.fullmatch(r"0*([1-9][0-9]{0,8})(-[0-9]+)?", value)):
            counts[name] = int(match[1])
            if match[2] and int(match[2][1:]) != counts[name]:
                notes.add(option.line, f"`{option}` becomes {match[1]}: a run has a fixed size.")
        elif name in _GPU_COUNTS and count_gpus(name, value):
            if name == "gpus-per-task":
                notes.add(
                    option.line, f"`{option}` becomes GPUs per node: each rank sees all, and picks by LOCAL_RANK."
                )
        elif name == "gres" and value:
            others = []
            for entry in value.split(","):
                gpu = re.fullmatch(r"(?:gres[:/])?gpu(?::(.+))?", entry)
                if not gpu or "gpus-per-node" in counts or not count_gpus("gpus-per-node", gpu[1] or "1"):
                    others.append(entry)
            if others:
                _keep_directive(Option(name, ",".join(others), option.line), sbatch, notes)
        elif name in _RESOURCE_KEYS and value:
            resources[_RESOURCE_KEYS[name]] = value
        else:
            _keep_directive(option, sbatch, notes)
    return counts, resources, sbatch


def _keep_directive(option: Option, sbatch: dict[str, Any], notes: Notes) -> None:
    """Puts an option under `sbatch`, or notes why a job file can't hold it."""
    is_flag = option.value is None and option.name not in NEEDS_VALUE
    value = True if is_flag else (option.value or "")
    try:
        to_directive(option.name, value)
    except ValueError:
        reason = RESERVED.get(option.name, "a job file has no way to say it")
        notes.add(option.line, f"`{option}` is left out: {reason}.")
    else:
        sbatch[option.name] = value


def _shape(counts: Mapping[str, int], line: int, notes: Notes) -> _Shape:
    """The nodes, and the tasks and GPUs on each, that SLURM would make of these counts."""

    def per_node(name: str) -> int:
        if counts[name] % nodes:
            notes.add(line, f"`--{name}={counts[name]}` is rounded up, as each of the {nodes} nodes gets as many.")
        return math.ceil(counts[name] / nodes)

    total_tasks = counts.get("ntasks", 1)
    if "nodes" in counts:
        nodes = counts["nodes"]
    elif "ntasks-per-node" in counts:
        nodes = math.ceil(total_tasks / counts["ntasks-per-node"])
    else:
        nodes = 1
        if total_tasks > 1:
            notes.add(line, f"`--ntasks={total_tasks}` named no number of nodes, so the job asks for one.")
    tasks = per_node("ntasks") if "ntasks" in counts else counts.get("ntasks-per-node", 1)
    gpus = counts.get("gpus-per-node", 0)
    if not gpus and "gpus" in counts:
        gpus = per_node("gpus")
    if not gpus:
        gpus = tasks * counts.get("gpus-per-task", 0)
    elif "ntasks-per-gpu" in counts:
        tasks = gpus * counts["ntasks-per-gpu"]
    return _Shape(nodes, tasks, gpus)


def _torchrun_ranks(written: str, gpus: int, setup: str, line: int, notes: Notes) -> int:
    """The number that `--nproc-per-node` stands for. A variable is looked up in `setup`; the guess is one per GPU."""
    text = written.strip("\"'")
    if variable := re.fullmatch(r"\$\{?(\w+)\}?", text):
        values = re.findall(rf"^(?:export\s+)?{variable[1]}=[\"']?([0-9]+)[\"']?\s*(?:#.*)?$", setup, re.MULTILINE)
        text = values[-1] if values else text
    if re.fullmatch(r"[1-9][0-9]{0,8}", text):
        return int(text)
    if not gpus or not re.fullmatch(r"gpu|auto|\$\{?SLURM_GPUS_(ON|PER)_NODE\}?", text):
        notes.add(line, f"`--nproc-per-node={written}` is taken to be {gpus or 1}: check resources.tasks_per_node.")
    return gpus or 1
