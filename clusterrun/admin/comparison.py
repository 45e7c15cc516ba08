"""Where a cluster file and the live cluster disagree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from clusterrun.spec.cluster import Cluster, Partition, PartitionSettings
from clusterrun.spec.job import Resources
from clusterrun.spec.live_partitions import LivePartition
from clusterrun.spec.reading.units import parse_memory, parse_time
from clusterrun.spec.reading.values import choices, suggest
from clusterrun.spec.rules import slurm_names, with_own_rules
from clusterrun.spec.sbatch.options import OPTIONS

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
        wanted = slurm_names(partition)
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
        elif len(wanted) > 1:
            listed = [by_name[slurm_name] for slurm_name in wanted if slurm_name in by_name]
            yield from _differences_in_a_list(name, partition, listed)
        yield from _unknown_directives(name, partition, inherited=cluster.forbid)
    yield from _unknown_directives("forbid", cluster)
    if named and (absent := [name for name in by_name if name not in named]):
        yield CheckResult("note", "partitions", f"not in the file, so no job can name them: {', '.join(absent)}.")
    if len(cluster.partitions) > 1 and not cluster.default_partition:
        outcome = "goes to SLURM's default, without that partition's settings"
        if ruled := with_own_rules(cluster):
            outcome = f"is refused, as it would miss the rules for {', '.join(ruled)}"
        yield CheckResult("note", "default_partition", f"is not set: a job that names no partition {outcome}.")


def _unknown_directives(
    subject: str, settings: PartitionSettings, inherited: Sequence[str] = ()
) -> Iterator[CheckResult]:
    """A misspelt entry of `forbid` forbids nothing. It is only noted, as it may be the option of a plugin."""
    known = (*OPTIONS, *Resources.model_fields)
    for name in settings.forbid:
        if name not in (*known, *inherited):
            guess = f" Did you mean {meant}?" if (meant := suggest(name, known, 0.6)) else ""
            yield CheckResult("note", subject, f"--{name} is forbidden, but is not a standard option of sbatch.{guess}")


def _differences_in_a_list(name: str, partition: Partition, listed: Sequence[LivePartition]) -> Iterator[CheckResult]:
    """Only notes: whether a job must suit all the partitions that it lists is up to SLURM's EnforcePartLimits."""
    for live in listed:
        for result in _differences(name, partition, live):
            yield CheckResult("note", name, f"in {live.name}, {result.text}")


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
