"""Where a cluster file and the live cluster disagree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from clusterrun.spec.cluster import Cluster, Partition
from clusterrun.spec.live_partitions import LivePartition
from clusterrun.spec.reading.units import parse_memory, parse_time
from clusterrun.spec.reading.values import choices

# The upper limits, each with the function that makes its values comparable.
_MAXIMA: dict[str, Callable[[Any], float]] = {
    "time": parse_time,
    "nodes": int,
    "gpus_per_node": int,
    "cpus_per_node": int,
    "memory": parse_memory,
}


@dataclass(frozen=True)
class CheckResult:
    """One line of `cluster check`. Its subject is a partition, or a key of the cluster file."""

    level: Literal["ok", "note", "error"]
    subject: str
    text: str


def compare(cluster: Cluster, live: Sequence[LivePartition]) -> Iterator[CheckResult]:
    """The errors and notes from comparing each partition of the cluster file with SLURM's."""
    by_name = {partition.name: partition for partition in live}
    named: set[str] = set()
    for name, partition in cluster.partitions.items():
        wanted = partition.slurm_partition.split(",") if partition.slurm_partition else []
        named.update(wanted)
        for variable in (variable for variable, value in partition.env.items() if "$" in value):
            yield CheckResult(
                "note", name, f"env.{variable} holds `$`, which is not expanded. Export it in setup instead."
            )
        for slurm_name in wanted:
            if slurm_name not in by_name:
                yield CheckResult("error", name, f"SLURM has no partition {slurm_name}. {choices(slurm_name, by_name)}")
        if len(wanted) == 1 and wanted[0] in by_name:
            yield from _differences(name, partition, by_name[wanted[0]])
    if named and (absent := [name for name in by_name if name not in named]):
        yield CheckResult("note", "partitions", f"not in the file, so no job can name them: {', '.join(absent)}.")
    if len(cluster.partitions) > 1 and not cluster.default_partition:
        outcome = "a job that names no partition goes to SLURM's default, without that partition's settings"
        yield CheckResult("note", "default_partition", f"is not set: {outcome}.")


def _differences(name: str, partition: Partition, live: LivePartition) -> Iterator[CheckResult]:
    """Where one partition's settings promise what SLURM would refuse.

    A limit that is tighter than SLURM's is the site's choice, and is not reported.
    """
    if live.state != "UP":
        yield CheckResult("note", name, f"the partition is {live.state}.")
    for key, amount in _MAXIMA.items():
        if key == "gpus_per_node" and partition.gpu_request == "none":
            continue  # jobs don't ask SLURM for GPUs here
        in_file = getattr(partition.limits, key)
        in_slurm = getattr(live.limits, key)
        if in_file is None or in_slurm is None or amount(in_file) <= amount(in_slurm):
            continue
        problem = f"limits.{key} is {in_file}, but SLURM allows {in_slurm}."
        if key in ("time", "nodes") and partition.sbatch.get("qos"):
            yield CheckResult("note", name, f"{problem} That is right only if the QOS lifts the partition's limit.")
        else:
            yield CheckResult("error", name, f"{problem} Lower it.")
    if partition.limits.min_nodes and partition.limits.min_nodes < (live.limits.min_nodes or 0):
        problem = f"limits.min_nodes is {partition.limits.min_nodes}, but SLURM needs {live.limits.min_nodes}."
        yield CheckResult("error", name, f"{problem} Raise it.")
    offered = live.gpu_types if partition.gpu_type_request == "name" else live.features
    for kind in partition.gpu_types.values():
        is_expression = any(sign in kind for sign in "&|[")  # a constraint of several features
        if kind not in offered and not is_expression:
            remedy = choices(kind, offered) if offered else "Remove it, or change gpu_type_request."
            yield CheckResult("error", name, f"gpu_types has {kind}, but no node there does. {remedy}")
