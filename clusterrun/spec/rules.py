"""A partition's rules: the settings that neither a job nor a user's own cluster file can loosen.

They are `policy`, `forbid`, `limits.gpus` and the health check. They belong to SLURM's partition, and not only to the
entry that states them: a job that can reach that partition under another name is held to them too.
"""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from clusterrun.spec.cluster import Cluster, Partition, PartitionSettings, Policy, unlisted_partition

# Where the job has started. Only the batch step has that in SLURM_JOB_PARTITION: other steps get the job's whole list.
PARTITION_VARIABLE = "CLUSTERRUN_PARTITION"

Settings = TypeVar("Settings", bound=PartitionSettings)
Amount = TypeVar("Amount", int, float)


def held_to(settings: Settings, others: Sequence[PartitionSettings]) -> Settings:
    """`settings`, with only what all of `others` allow too. The health check stays as it is."""
    everyone: list[PartitionSettings] = [*others, settings]
    rules = {
        "policy": tightest([each.policy for each in everyone]),
        "forbid": tuple(dict.fromkeys(name for each in everyone for name in each.forbid)),
        "limits": settings.limits.model_copy(update={"gpus": _lowest(each.limits.gpus for each in everyone)}),
    }
    return settings.model_copy(update=rules)


def tightest(policies: Sequence[Policy]) -> Policy:
    """The policy that allows only what all allow."""
    routes = [route for route in policies[0].routes if all(route in policy.routes for policy in policies)]
    values: dict[str, Any] = {"routes": routes}
    for key in ("max_attempts", "max_retries", "max_idle"):
        values[key] = _lowest(getattr(policy, key) for policy in policies)
    return Policy.model_validate(values)


def _lowest(caps: Iterable[Amount | None]) -> Amount | None:
    return min((cap for cap in caps if cap is not None), default=None)


def slurm_names(partition: Partition) -> list[str]:
    """SLURM's partitions in which a job of this entry may start. Empty where that is left to SLURM."""
    return partition.slurm_partition.split(",") if partition.slurm_partition else []


def entries_for(cluster: Cluster, names: Sequence[str]) -> list[Partition]:
    """The entries that describe these partitions of SLURM.

    For each, those that name it alone, or else those that list it, or else those that leave the choice to SLURM, or
    else the top of the file.
    """
    entries = cluster.partitions.values()
    found = []
    for name in names:
        alone = [entry for entry in entries if slurm_names(entry) == [name]]
        listing = [entry for entry in entries if name in slurm_names(entry)]
        leaving_it = [entry for entry in entries if not entry.slurm_partition]
        found += alone or listing or leaving_it or [unlisted_partition(cluster, name)]
    return found


def with_own_rules(cluster: Cluster) -> list[str]:
    """The entries whose rules a job would miss if it reached their partition with only the top of the file."""

    def rules(settings: PartitionSettings) -> object:
        return settings.policy, settings.forbid, settings.limits.gpus, settings.health_check

    return [name for name, entry in cluster.partitions.items() if rules(entry) != rules(cluster)]


def with_health_checks_of(settings: Settings, entries: Sequence[Partition]) -> Settings:
    """`settings`, for a job that may start in any of these entries' partitions.

    One partition's check may fail on another's hardware. So a check that not all of them have runs only where it
    belongs, which is known once the job has started.
    """
    further = [(entry, _beyond(entry.health_check, settings.health_check)) for entry in entries]
    timeouts = [entry.health_check_timeout for entry, lines in further if lines]
    if not timeouts:
        return settings
    if len({lines for _, lines in further}) == 1:
        added = further[0][1]
    else:
        added = tuple(dict.fromkeys(_only_in(slurm_names(entry), lines) for entry, lines in further if lines))
    if settings.health_check:
        timeouts.append(settings.health_check_timeout)
    checks = {"health_check": (*settings.health_check, *added), "health_check_timeout": max(timeouts)}
    return settings.model_copy(update=checks)


def _beyond(lines: tuple[str, ...], start: tuple[str, ...]) -> tuple[str, ...]:
    """The lines that follow `start`, or all of them if they begin otherwise."""
    return lines[len(start) :] if lines[: len(start)] == start else lines


def _only_in(partitions: Sequence[str], lines: Sequence[str]) -> str:
    patterns = "|".join(f"*,{shlex.quote(name)},*" for name in partitions) or "*"
    return "\n".join([f'case ",${PARTITION_VARIABLE}," in {patterns})', *lines, ";; esac"])
