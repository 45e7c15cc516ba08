"""Keeps a user's own cluster file, which is laid over the site's, from loosening the site's rules (see `rules.py`).

The user's file can change an entry, add one for the same partition under a new name, or point an entry elsewhere. So
each file is read alone, and an entry is held to what each of them says of the partitions that it leads to.
"""

from collections.abc import Sequence

from clusterrun.errors import Mistake
from clusterrun.spec.checks.forbidden import is_forbidden
from clusterrun.spec.cluster import Cluster, Partition, PartitionSettings, unlisted_partition
from clusterrun.spec.reading.documents import Document
from clusterrun.spec.rules import Settings, entries_for, held_to, slurm_names, with_health_checks_of


def with_rules_of_each(files: Sequence[Cluster], merged: Cluster) -> Cluster:
    """`merged`, with the tightest rules of `files`, and the health checks of them all. The site's file is the first."""
    partitions = {}
    for name, entry in merged.partitions.items():
        described = [_in_the_sites_file(file, name, entry) for file in files[:-1]]
        users = files[-1].partitions.get(name) or unlisted_partition(files[-1], None)
        partitions[name] = _ruled(entry, [*described, [users]])
    cluster = _ruled(merged, [[unlisted_partition(file, None)] for file in files])
    return cluster.model_copy(update={"partitions": partitions})


def refuse_forbidden_settings(document: Document, users: Cluster, site: Cluster, merged: Cluster) -> None:
    """Raises BadInput if the user's file, which says `users`, gives jobs what the site forbids them to give."""
    places: list[tuple[str | None, PartitionSettings, list[Partition]]] = [
        (None, users, [unlisted_partition(site, None)])
    ]
    for name, entry in merged.partitions.items():
        places.append((name, users.partitions.get(name, users), _in_the_sites_file(site, name, entry)))
    for partition, own, entries in places:
        for entry in entries:
            keys = [("defaults", key) for key in own.defaults.model_fields_set if key in entry.forbid]
            for directive, value in own.sbatch.items():
                if is_forbidden(directive, entry.forbid) and value != entry.sbatch.get(directive):
                    keys.append(("sbatch", directive))
            for key in keys:
                raise document.explain(_forbidden(document, partition, key))


def _forbidden(document: Document, partition: str | None, key: tuple[str, ...]) -> Mistake:
    if partition is None:
        return Mistake(key, "but the site's cluster file forbids it.\nRemove the key.")
    problem = f"but the site's cluster file forbids it for partition {partition!r}."
    in_the_entry = ("partitions", partition, *key)
    if document.as_spelt(in_the_entry) in document.lines:
        return Mistake(in_the_entry, f"{problem}\nRemove the key.")
    return Mistake(key, f"{problem}\nMove the key into the partitions that allow it.")


def _in_the_sites_file(site: Cluster, name: str, entry: Partition) -> list[Partition]:
    """What the site says of the partitions that this entry leads to, once the user's file has been laid over it."""
    same = site.partitions.get(name)
    if same and same.slurm_partition == entry.slurm_partition:
        return [same]
    if not entry.slurm_partition:  # the job may end up anywhere
        return [unlisted_partition(site, None), *site.partitions.values()]
    return entries_for(site, slurm_names(entry))


def _ruled(settings: Settings, by_file: Sequence[Sequence[Partition]]) -> Settings:
    """`settings`, under each file's entries for it. The first file that has a health check sets its timeout."""
    ruled = held_to(settings, [entry for entries in by_file for entry in entries])
    checked = [with_health_checks_of(Partition(), entries) for entries in by_file]
    checked = [each for each in checked if each.health_check]
    if not checked:
        return ruled
    lines = tuple(line for each in checked for line in each.health_check)
    return ruled.model_copy(update={"health_check": lines, "health_check_timeout": checked[0].health_check_timeout})
