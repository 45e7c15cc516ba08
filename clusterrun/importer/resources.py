"""Turns a script's directives and launch line into `resources`, `launch` and `sbatch`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from clusterrun.importer.launch_line import Launch
from clusterrun.spec.sbatch.directives import RESERVED, to_directive
from clusterrun.spec.sbatch.header import Notes, Option
from clusterrun.spec.sbatch.options import NEEDS_VALUE
from clusterrun.spec.shell.statements import RANK_MAKERS

_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task")
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task")
_AS_WRITTEN = {"partition": "partition", "mem": "memory", "time": "time"}
_RANK_MAKER = re.compile(rf"\b({RANK_MAKERS})\b")


def convert(
    options: Mapping[str, Option], launch: Launch, setup: str, line: int, notes: Notes
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The job's `launch`, `resources` and `sbatch`. `line` is that of the launch."""
    counts, resources, sbatch = _sort_options(options, notes)
    if {"ntasks", "ntasks-per-node"} & set(launch.srun_options):
        step = {name: count for name, count in counts.items() if not name.startswith("ntasks")}
    else:
        step = dict(counts)
    step |= {name: max(1, int(value)) for name, value in launch.srun_options.items()}

    nodes, allocated_tasks, gpus = _shape(counts, line, notes)
    if step.get("nodes", nodes) != nodes:
        notes.add(line, f"srun used {step['nodes']} of the {nodes} nodes; the command will run on all of them.")
    tasks = _shape(step, line, notes)[1] if launch.by_srun else 1
    cpus = step.get("cpus-per-task") if launch.by_srun else None
    cpus_per_node = cpus * tasks if cpus else allocated_tasks * counts.get("cpus-per-task", 1)

    style, ranks = "ranks", tasks
    if launch.torchrun_ranks is not None:
        ranks = _torchrun_ranks(launch.torchrun_ranks, gpus, setup, line, notes)
    elif tasks == 1 and (gpus > 1 or allocated_tasks > 1 or _RANK_MAKER.search(f"{setup}\n{launch.command}")):
        style, ranks = "self", 1
        notes.add(line, "`launch: self` keeps one copy of the command on a node, which has all of its GPUs and CPUs.")
    if nodes > 1 and not launch.by_srun:
        notes.add(line, f"without srun, this ran on the first node alone; it will now run on each of the {nodes}.")

    shape = {
        "nodes": nodes if nodes > 1 or "nodes" in counts else None,
        "gpus_per_node": gpus or None,
        "gpu_type": resources.pop("gpu_type", None),
        "tasks_per_node": ranks if style == "ranks" and ranks != (gpus or 1) else None,
        "cpus_per_task": max(1, cpus_per_node // ranks) if cpus_per_node > ranks or "cpus-per-task" in step else None,
    }
    if "cpus-per-gpu" in sbatch:
        shape["cpus_per_task"] = None
    ordered = {"partition": resources.pop("partition", None), **shape, **resources}
    return style, {key: value for key, value in ordered.items() if value is not None}, sbatch


def _sort_options(options: Mapping[str, Option], notes: Notes) -> tuple[dict[str, int], dict[str, Any], dict[str, Any]]:
    counts: dict[str, int] = {}
    resources: dict[str, Any] = {}
    sbatch: dict[str, Any] = {}

    def count_gpus(name: str, text: str) -> bool:
        match = re.fullmatch(r"([0-9]{1,9})|([\w.-]+?)(?::([0-9]{1,9}))?", text)
        if match:
            counts[name] = int(match[1] or match[3] or 1)
            resources.update({"gpu_type": match[2]} if match[2] else {})
        return bool(match)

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
                _carry(Option(name, ",".join(others), option.line), sbatch, notes)
        elif name in _AS_WRITTEN and value:
            resources[_AS_WRITTEN[name]] = value
        else:
            _carry(option, sbatch, notes)
    return counts, resources, sbatch


def _carry(option: Option, sbatch: dict[str, Any], notes: Notes) -> None:
    value = True if option.value is None and option.name not in NEEDS_VALUE else option.value or ""
    try:
        to_directive(option.name, value)
    except ValueError:
        reason = RESERVED.get(option.name, "a job file has no way to say it")
        notes.add(option.line, f"`{option}` is left out: {reason}.")
    else:
        sbatch[option.name] = value


def _shape(counts: Mapping[str, int], line: int, notes: Notes) -> tuple[int, int, int]:
    """Nodes, and the tasks and GPUs on each."""

    def per_node(name: str) -> int:
        if counts[name] % nodes:
            notes.add(line, f"`--{name}={counts[name]}` is rounded up, as each of the {nodes} nodes gets as many.")
        return math.ceil(counts[name] / nodes)

    total = counts.get("ntasks")
    nodes = counts.get("nodes") or math.ceil((total or 1) / counts.get("ntasks-per-node", total or 1))
    if "nodes" not in counts and "ntasks-per-node" not in counts and (total or 1) > 1:
        notes.add(line, f"`--ntasks={total}` named no number of nodes, so the job asks for one.")
    tasks = per_node("ntasks") if total else counts.get("ntasks-per-node", 1)
    gpus = counts.get("gpus-per-node") or (per_node("gpus") if "gpus" in counts else 0)
    if gpus and "ntasks-per-gpu" in counts:
        tasks = gpus * counts["ntasks-per-gpu"]
    return nodes, tasks, gpus or tasks * counts.get("gpus-per-task", 0)


def _torchrun_ranks(written: str, gpus: int, setup: str, line: int, notes: Notes) -> int:
    text = written.strip("\"'")
    if variable := re.fullmatch(r"\$\{?(\w+)\}?", text):
        values = re.findall(rf"^(?:export\s+)?{variable[1]}=[\"']?([0-9]+)[\"']?\s*(?:#.*)?$", setup, re.MULTILINE)
        text = values[-1] if values else text
    if re.fullmatch(r"[1-9][0-9]{0,8}", text):
        return int(text)
    if not gpus or not re.fullmatch(r"gpu|auto|\$\{?SLURM_GPUS_(ON|PER)_NODE\}?", text):
        notes.add(line, f"`--nproc-per-node={written}` is taken to be {gpus or 1}: check resources.tasks_per_node.")
    return gpus or 1
