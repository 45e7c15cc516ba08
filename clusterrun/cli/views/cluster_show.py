"""`cluster show`: the partitions and the policy, for users."""

from collections.abc import Sequence
from pathlib import Path

from clusterrun.cli import output
from clusterrun.probe.durations import format_duration
from clusterrun.spec.cluster import ROUTES, Cluster, Partition, Policy

_HEADING = ("PARTITION", "TIME", "NODES", "GPUS", "CPUS", "MEMORY", "NOTES")


def print_partitions(cluster: Cluster, files: Sequence[Path]) -> None:
    rows = [_partition_row(name, each, name == cluster.default_partition) for name, each in cluster.partitions.items()]
    if rows:
        print("\n".join(output.columns([_HEADING, *rows])))
        print("\nGPUs, CPUs and memory are per node." + (" * is the default." if cluster.default_partition else ""))
    else:
        print("No partitions are listed, so a job can name any of SLURM's.")
    if rules := _rules(cluster.policy):
        print(f"Policy: {'; '.join(rules)}.")
    if cluster.runs_dir:
        print(f"Runs are kept in {cluster.runs_dir}.")
    print(f"From {' and '.join(map(str, files))}." if files else "From SLURM itself, as there is no cluster file.")


def _partition_row(name: str, partition: Partition, is_default: bool) -> tuple[object, ...]:
    limits = partition.limits
    notes = []
    if partition.description:
        notes.append(partition.description)
    if partition.gpu_types:
        notes.append(f"gpu_type {' or '.join(partition.gpu_types)}")
    if partition.require:
        notes.append(f"needs {', '.join(partition.require)}")
    return (
        f"{name}*" if is_default else name,
        limits.time or "-",
        _span(limits.min_nodes, limits.nodes),
        _span(limits.min_gpus_per_node, limits.gpus_per_node),
        limits.cpus_per_node or "-",
        limits.memory or "-",
        "; ".join(notes),
    )


def _span(least: int | None, most: int | None) -> str:
    if most is None:
        return f"{least}+" if least else "-"
    return f"{least}-{most}" if least and least != most else str(most)


def _rules(policy: Policy) -> list[str]:
    """A phrase for each thing that the policy restricts."""
    rules = []
    if policy.max_attempts is not None:
        rules.append(f"at most {policy.max_attempts} attempts")
    if policy.max_retries is not None:
        rules.append(f"at most {policy.max_retries} retries")
    if policy.max_idle is not None:
        rules.append(f"idle for at most {format_duration(policy.max_idle)}")
    if set(policy.routes) != set(ROUTES):
        rules.append(f"recovery by {' or '.join(policy.routes) or 'no route'}")
    return rules
