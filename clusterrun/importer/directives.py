"""Sorts a script's directives into what it asks of SLURM, and the keys of a job file that say the same."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from clusterrun.importer.findings import Findings
from clusterrun.spec.sbatch.directives import RESERVED, to_directive
from clusterrun.spec.sbatch.header import Option
from clusterrun.spec.sbatch.options import NEEDS_VALUE

_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task")
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task")
_RESOURCE_KEYS = {"partition": "partition", "mem": "memory", "time": "time"}  # their values carry over as they are
_READ_ELSEWHERE = ("job-name", "chdir", "array")
# Where the log goes, and how sbatch answers. Neither bears on what the job runs.
_OF_NO_CONSEQUENCE = ("output", "error", "open-mode", "parsable", "quiet", "wait")


@dataclass
class Directives:
    options: Mapping[str, Option]
    counts: dict[str, int] = field(default_factory=dict)  # of nodes, tasks, CPUs and GPUs, by the option's name
    resources: dict[str, Any] = field(default_factory=dict)
    sbatch: dict[str, Any] = field(default_factory=dict)
    container: dict[str, str] = field(default_factory=dict)  # Pyxis's options

    def value(self, name: str) -> str | None:
        return self.options[name].value if name in self.options else None


@dataclass(frozen=True)
class Shape:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int


def sort_directives(options: Mapping[str, Option], findings: Findings) -> Directives:
    found = Directives(options)
    for name, option in options.items():
        value = option.value or ""
        if name in _READ_ELSEWHERE or name in _OF_NO_CONSEQUENCE:
            continue
        if name in _COUNTS and (match := re.fullmatch(r"0*([1-9][0-9]{0,8})(-[0-9]+)?", value)):
            found.counts[name] = int(match[1])
            if match[2] and int(match[2][1:]) != found.counts[name]:
                findings.mark(option.line, f"`{option}` became {match[1]}, as a run has a fixed size. Choose the size.")
        elif name in _GPU_COUNTS and _count_gpus(name, value, found):
            continue
        elif name == "gres" and value:
            _sort_gres(option, found, findings)
        elif name in _RESOURCE_KEYS and value:
            found.resources[_RESOURCE_KEYS[name]] = value
        elif name.startswith(("container-", "no-container-")):
            found.container[name] = value
        else:
            _keep(option, found, findings)
    return found


def _count_gpus(name: str, text: str, found: Directives) -> bool:
    """Records a request like `4`, `a100` or `a100:4`. Returns whether the text was one."""
    match = re.fullmatch(r"([0-9]{1,9})|([\w.-]+?)(?::([0-9]{1,9}))?", text)
    if not match:
        return False
    bare_count, gpu_type, count_of_type = match.groups()
    found.counts[name] = int(bare_count or count_of_type or 1)
    if gpu_type:
        found.resources["gpu_type"] = gpu_type
    return True


def _sort_gres(option: Option, found: Directives, findings: Findings) -> None:
    others = []
    for entry in (option.value or "").split(","):
        gpu = re.fullmatch(r"(?:gres[:/])?gpu(?::(.+))?", entry)
        if not gpu or "gpus-per-node" in found.counts or not _count_gpus("gpus-per-node", gpu[1] or "1", found):
            others.append(entry)
    if others:
        _keep(Option(option.name, ",".join(others), option.line), found, findings)


def _keep(option: Option, found: Directives, findings: Findings) -> None:
    """Puts an option under `sbatch`, or says why a job file can't hold it."""
    is_flag = option.value is None and option.name not in NEEDS_VALUE
    value = True if is_flag else (option.value or "")
    try:
        to_directive(option.name, value)
    except ValueError:
        if option.name == "signal":
            findings.note(
                option.line,
                f"`{option}` is left out: clusterrun times the limit itself. If the program saves only on that "
                "signal, make it save at intervals too.",
            )
        else:
            reason = RESERVED.get(option.name, "a job file has no way to say it")
            findings.mark(option.line, f"`{option}` is left out: {reason}. Check that the job can do without it.")
    else:
        found.sbatch[option.name] = value


def shape_of(counts: Mapping[str, int]) -> Shape:
    """The nodes, and the tasks and GPUs on each, that SLURM would make of these counts. Shares are rounded up."""
    if "nodes" in counts:
        nodes = counts["nodes"]
    elif "ntasks-per-node" in counts:
        nodes = math.ceil(counts.get("ntasks", 1) / counts["ntasks-per-node"])
    else:
        nodes = 1
    tasks = math.ceil(counts["ntasks"] / nodes) if "ntasks" in counts else counts.get("ntasks-per-node", 1)
    gpus = counts.get("gpus-per-node") or math.ceil(counts.get("gpus", 0) / nodes)
    if not gpus and "ntasks-per-gpu" in counts:
        gpus = math.ceil(tasks / counts["ntasks-per-gpu"])
    elif not gpus:
        gpus = tasks * counts.get("gpus-per-task", 0)
    elif "ntasks-per-gpu" in counts:
        tasks = gpus * counts["ntasks-per-gpu"]
    return Shape(nodes, tasks, gpus)


def slurm_variables(directives: Directives) -> dict[str, str]:
    """The variables by which SLURM tells a script of its size. Those that it would leave unset are missing."""
    counts = directives.counts
    shape = shape_of(counts)
    has_tasks = any(name.startswith("ntasks") for name in counts)
    tasks = counts.get("ntasks", shape.nodes * shape.tasks_per_node) if has_tasks else None
    values = {
        "SLURM_NNODES": shape.nodes,
        "SLURM_JOB_NUM_NODES": shape.nodes,
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_NTASKS_PER_NODE": counts.get("ntasks-per-node"),
        "SLURM_CPUS_PER_TASK": counts.get("cpus-per-task"),
        "SLURM_GPUS_ON_NODE": shape.gpus_per_node,
        "SLURM_GPUS": directives.value("gpus"),
        "SLURM_GPUS_PER_NODE": directives.value("gpus-per-node"),
        "SLURM_GPUS_PER_TASK": directives.value("gpus-per-task"),
    }
    return {name: str(value) for name, value in values.items() if value}


def check_array(option: Option, reads_its_index: bool, findings: Findings) -> None:
    """A job array is a sweep, or else a chain in which each job goes on where the last one stopped."""
    if (option.value or "").endswith("%1") and not reads_its_index:
        advice = (
            "It looks like a chain of restarts, which a run does not need: clusterrun starts it again after each time "
            "limit until the program ends. Check that the program resumes by itself."
        )
    else:
        advice = "For a run of each index, put {index} in the command, and pass `--sweep vars.index=0,1,2` to `submit`."
    findings.mark(option.line, f"`{option}` is left out, so the program runs once. {advice}")
