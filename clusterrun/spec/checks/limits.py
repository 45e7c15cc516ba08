"""Whether a partition would take a job."""

import os
from collections.abc import Iterator

from clusterrun.errors import Mistake
from clusterrun.spec.checks.amounts import excesses
from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job, Resources
from clusterrun.spec.reading.units import parse_time
from clusterrun.spec.reading.values import choices
from clusterrun.spec.sbatch.directives import FROM_RESOURCES
from clusterrun.spec.sbatch.options import value_in_environment
from clusterrun.spec.sbatch.request import requested

_ALL_MEMORY = "0"


def with_defaults(job: Job, partition: Partition, name: str | None) -> Job:
    """The job, with the partition's defaults for the resources that it leaves out.

    A request for all of a node's memory becomes one for all that the partition allows.
    `job` must be as its file gave it, or earlier defaults would pass for its own values.
    """
    own = job.resources.model_dump(exclude_unset=True)
    defaults = partition.defaults.model_dump()
    if job.sbatch.get("mem-per-cpu") or job.sbatch.get("mem-per-gpu"):
        del defaults["memory"]
    if job.sbatch.get("cpus-per-gpu"):
        del defaults["cpus_per_task"]
    resources = Resources.model_validate(defaults | own | {"partition": name})
    if job.launch == "self" and resources.cpus_per_task and "cpus_per_task" not in own:
        # The default is for one rank, but under `launch: self` one task holds all the ranks of a node.
        resources = resources.model_copy(update={"cpus_per_task": resources.cpus_per_task * resources.ranks_per_node})
    if resources.memory == _ALL_MEMORY and partition.limits.memory:
        resources = resources.model_copy(update={"memory": partition.limits.memory})
    return job.model_copy(update={"resources": resources})


def capped_memory(written: Job, job: Job, partition: Partition) -> Iterator[Mistake]:
    """A remark where `with_defaults` has put the partition's limit in the place of all of a node's memory."""
    if written.resources.memory == _ALL_MEMORY != job.resources.memory and partition.memory_request != "none":
        problem = f"which is all of a node's, but {place_of(job)} allows {job.resources.memory}. The job asks for that."
        yield Mistake("resources.memory", problem)


def breaches(job: Job, partition: Partition) -> Iterator[Mistake]:
    """Each limit of the partition that the job's resources break."""
    asked = job.resources
    limits = partition.limits
    where = place_of(job)

    def breach(key: str, allowed: object, rule: str = "allows") -> Mistake:
        return Mistake(("resources", key), f"but {where} {rule} {allowed}.\nPass resources.{key}={allowed}.")

    for key, least, most in (
        ("nodes", limits.min_nodes, limits.nodes),
        ("gpus_per_node", limits.min_gpus_per_node, limits.gpus_per_node),
    ):
        if most is not None and getattr(asked, key) > most:
            yield breach(key, most)
        if least is not None and getattr(asked, key) < least:
            yield breach(key, least, "needs at least")
    if asked.time and limits.time and parse_time(asked.time) > parse_time(limits.time):
        yield breach("time", limits.time)
    yield from excesses(job, partition, where)
    if partition.gpu_request == "gpus-per-task" and asked.gpus_per_node % job.tasks_per_node:
        yield Mistake(
            "resources.tasks_per_node",
            f"but {where} asks for GPUs by task, and the tasks can't share {asked.gpus_per_node} evenly.\n"
            f"Pass resources.tasks_per_node={asked.gpus_per_node}, or start the ranks yourself under launch=self.",
        )
    if asked.gpus_per_node and asked.gpu_type and partition.gpu_types and asked.gpu_type not in partition.gpu_types:
        yield Mistake("resources.gpu_type", f"which {where} lacks.\n{choices(asked.gpu_type, partition.gpu_types)}")


def missing_requirements(job: Job, partition: Partition) -> Iterator[Mistake]:
    """Each entry of the partition's `require` that neither the job nor an SBATCH_ variable gives."""
    bare = job.model_copy(update={"sbatch": {}})  # to tell whether a null in `sbatch` removes anything
    for name in partition.require:
        if name in Resources.model_fields:
            section = "resources"
            given = getattr(job.resources, name)
            for directive, value in job.sbatch.items():
                if (
                    value is None
                    and FROM_RESOURCES.get(directive) == name
                    and requested(bare, partition).get(directive)
                ):
                    yield Mistake(("sbatch", directive), f"but {place_of(job)} requires it.\nRemove the key.")
        else:
            section = "sbatch"
            given = (partition.sbatch | job.sbatch).get(name)
        if not (given or value_in_environment(name, os.environ)):
            remedy = f"Add `{section}: {{{name}: ...}}`, or pass {section}.{name}=VALUE."
            yield Mistake((section, name), f"but {place_of(job)} requires it.\n{remedy}")


def place_of(job: Job) -> str:
    """Words for the job's partition, in a message."""
    return f"partition {job.resources.partition!r}" if job.resources.partition else "this cluster"
