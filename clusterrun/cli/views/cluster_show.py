"""`cluster show`: the partitions and the policy, for users."""

from collections.abc import Sequence
from pathlib import Path

from clusterrun.cli import formatting, output
from clusterrun.probe.durations import format_duration
from clusterrun.spec.cluster import ROUTES, Cluster, Partition, PartitionSettings, Policy

_HEADING = ("PARTITION", "TIME", "NODES", "GPUS", "CPUS", "MEMORY", "NOTES")


def print_partitions(cluster: Cluster, files: Sequence[Path]) -> None:
    rows = [_partition_row(name, each, cluster) for name, each in cluster.partitions.items()]
    if rows:
        print("\n".join(output.columns([_HEADING, *rows])))
        print("\nGPUs, CPUs and memory are per node." + (" * is the default." if cluster.default_partition else ""))
    else:
        print("No partitions are listed, so a job can name any of SLURM's.")
        if notes := _notes(cluster):
            print(f"Every job: {'; '.join(notes)}.")
    if rules := _rules(cluster.policy):
        print(f"Policy: {'; '.join(rules)}.")
    for name, partition in cluster.partitions.items():
        if partition.policy != cluster.policy:
            print(f"Policy for {name}: {'; '.join(_rules(partition.policy)) or 'no bounds'}.")
    if cluster.runs_dir:
        print(f"Runs are kept in {cluster.runs_dir}.")
    print(f"From {' and '.join(map(str, files))}." if files else "From SLURM itself, as there is no cluster file.")


def _partition_row(name: str, partition: Partition, cluster: Cluster) -> tuple[object, ...]:
    limits = partition.limits
    default = cluster.default_partition or ""
    is_default = name == default if default in cluster.partitions else name in default.split(",")
    notes = [partition.description] if partition.description else []
    return (
        f"{name}*" if is_default else name,
        limits.time or "-",
        _span(limits.min_nodes, limits.nodes),
        _span(limits.min_gpus_per_node, limits.gpus_per_node),
        limits.cpus_per_node or "-",
        limits.memory or "-",
        "; ".join([*notes, *_notes(partition)]),
    )


def _notes(settings: PartitionSettings) -> list[str]:
    """A phrase for each thing that a job must know, and that has no column."""
    notes = []
    if settings.limits.gpus is not None:
        notes.append(f"at most {formatting.count(settings.limits.gpus, 'GPU')} in all")
    if settings.gpu_types:
        notes.append(f"gpu_type {' or '.join(settings.gpu_types)}")
    if settings.require:
        notes.append(f"needs {', '.join(settings.require)}")
    if settings.forbid:
        notes.append(f"forbids {', '.join(settings.forbid)}")
    if settings.container_by_default:
        notes.append(f"runs in {settings.container.image or 'a container'}, unless `container: none`")
    return notes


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
