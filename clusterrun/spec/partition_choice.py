"""Which entries of the cluster file a job goes to, and the one set of settings that holds for it.

A job may name several partitions, and SLURM starts it in the first that has room. There is still only one script, so
the job must suit them all, and they must agree on what goes into that script.
"""

from collections.abc import Mapping
from typing import Any

from clusterrun.errors import Mistake
from clusterrun.spec.checks.limits import with_defaults
from clusterrun.spec.cluster import Cluster, Partition, PartitionSettings, unlisted_partition
from clusterrun.spec.job import Job
from clusterrun.spec.reading.values import choices
from clusterrun.spec.rules import entries_for, held_to, slurm_names, with_health_checks_of, with_own_rules
from clusterrun.spec.sbatch.options import value_in_environment

Chosen = dict[str | None, Partition]  # by the entry's name, which is None where the partition is left to SLURM

# Partitions in a list may differ in these. The job is checked against each one's, or gets the strictest.
_MAY_DIFFER = ("limits", "require", "forbid", "policy", "health_check", "health_check_timeout")


def choose_partitions(cluster: Cluster, job: Job, env: Mapping[str, str]) -> Chosen:
    """The entries that the job names, or else the default. Raises Mistake."""
    partitions = cluster.partitions
    asked = job.resources.partition or cluster.default_partition
    if asked is None and len(partitions) == 1:
        (asked,) = partitions
    if not partitions:
        return {asked: unlisted_partition(cluster, asked)}
    if asked is None:
        return {None: _left_to_slurm(cluster, env)}

    is_one_entry = asked in partitions or any(entry.slurm_partition == asked for entry in partitions.values())
    words = [asked] if is_one_entry else asked.split(",")
    names = [_entry_name(partitions, word) for word in words]
    chosen: Chosen = {name: _with_rules_on_arrival(cluster, partitions[name], env) for name in names}
    for entry in chosen.values():
        if entry.slurm_partition and "partition" in entry.sbatch | job.sbatch and with_own_rules(cluster):
            problem = "which removes --partition, but the cluster's rules depend on the partition.\nRemove the key."
            raise Mistake("sbatch.partition", problem)
    return chosen


def _entry_name(partitions: Mapping[str, Partition], asked: str) -> str:
    """A job may also ask by SLURM's name, if one entry has it."""
    if asked in partitions:
        return asked
    by_slurm_name = [name for name, entry in partitions.items() if entry.slurm_partition == asked]
    if len(by_slurm_name) != 1:
        remedy = choices(asked, by_slurm_name or partitions)
        raise Mistake("resources.partition", f"but the cluster file doesn't have {asked!r}.\n{remedy}")
    return by_slurm_name[0]


def _left_to_slurm(cluster: Cluster, env: Mapping[str, str]) -> Partition:
    """The settings of a job that names no partition, where the file has several and no default."""
    if (ruled := with_own_rules(cluster)) and not value_in_environment("partition", env):
        raise Mistake(
            "resources.partition",
            f"but the cluster file has no default_partition, and has rules for {', '.join(ruled)}.\n"
            f"Pass resources.partition=NAME, with one of {', '.join(cluster.partitions)}.",
        )
    return _with_rules_on_arrival(cluster, unlisted_partition(cluster, None), env)


def _with_rules_on_arrival(cluster: Cluster, entry: Partition, env: Mapping[str, str]) -> Partition:
    """The entry, with the rules of the other entries whose partitions it lists, or SBATCH_PARTITION leads to."""
    names = slurm_names(entry)
    if len(names) == 1:
        return entry
    if not names and (variable := value_in_environment("partition", env)):
        names = variable.split(",")
    others = entries_for(cluster, names)
    if not entry.slurm_partition and entry in others:  # the job has chosen among those that leave it to SLURM
        others = [other for other in others if other.slurm_partition or other == entry]
    return with_health_checks_of(held_to(entry, others), others)


def combined(chosen: Chosen, written: Job) -> tuple[str | None, Partition]:
    """The name and the settings that stand for all the chosen entries. Raises Mistake where they disagree."""
    (first_name, first), *others = chosen.items()
    if not others:
        return first_name, first
    for name, entry in chosen.items():
        if not entry.slurm_partition:
            raise Mistake("resources.partition", f"but {name!r} leaves the partition to SLURM.\nName it alone.")
    ours = _in_the_script(first, written)
    for name, entry in others:
        theirs = _in_the_script(entry, written)
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                can_be_set = key.startswith(("resources.", "sbatch.", "env."))
                remedy = f"Set {key} in the job, or name one partition." if can_be_set else "Name one partition."
                problem = f"but one script can't serve {first_name!r} and {name!r}, which differ in {key}."
                raise Mistake("resources.partition", f"{problem}\n{remedy}")

    entries = list(chosen.values())
    in_slurm = dict.fromkeys(name for entry in entries for name in slurm_names(entry))
    settings = held_to(first, entries).model_copy(update={"slurm_partition": ",".join(in_slurm), "health_check": ()})
    return ",".join(map(str, chosen)), with_health_checks_of(settings, entries)


def _in_the_script(entry: Partition, written: Job) -> dict[str, Any]:
    """What this entry would give the job, by key. What the job sets itself is the same for every entry."""
    given = {key: getattr(entry, key) for key in PartitionSettings.model_fields if key not in _MAY_DIFFER}
    resources = with_defaults(written, entry, None).resources
    del given["defaults"]
    given["gpu_types"] = entry.gpu_types.get(resources.gpu_type or "", resources.gpu_type)
    if not resources.gpu_type:
        del given["gpu_type_request"]
    if not (written.container or entry.container_by_default):
        del given["container"]
    sections = {
        "resources": resources.model_dump(),
        "sbatch": given.pop("sbatch") | written.sbatch,
        "env": given.pop("env") | written.env,
    }
    by_key = {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
    return by_key | given
