"""Warns of GPU ranks that would get one CPU each, which is SLURM's default for a task.

Such a job runs, but its loader's workers take turns with the training process, and nothing says why it is slow.
"""

from collections.abc import Iterator

from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job
from clusterrun.spec.reading.documents import Document

_CPUS_FOR_A_GPU = 4  # only as an example
_DIRECTIVES_FOR_CPUS = ("cpus-per-gpu", "cpus-per-task", "mincpus")
_OUTCOME = "so loading data may leave the GPUs idle"


def cpu_warnings(job: Job, partition: Partition, document: Document) -> Iterator[tuple[str, str]]:
    """A key, and a sentence that goes on from its name. Whoever writes `cpus_per_task: 1` for a rank has chosen so."""
    resources = job.resources
    if not resources.gpus_per_node:
        return
    ranks_in_a_task = resources.ranks_per_node // job.tasks_per_node
    example = _example(job, partition)
    if example <= ranks_in_a_task:
        return  # the partition has no more to give

    if resources.cpus_per_task is None and not _gets_cpus_another_way(job, partition):
        who = "each rank gets" if ranks_in_a_task == 1 else f"the {ranks_in_a_task} ranks of a node share"
        yield (
            "resources.gpus_per_node",
            f"comes with no request for CPUs. Unless the site gives more by default, {who} one CPU, {_OUTCOME}. "
            f"Set resources.cpus_per_task, for example to {example}.",
        )
    is_the_jobs_own = document.get(("resources", "cpus_per_task")) is not None
    if is_the_jobs_own and ranks_in_a_task > 1 and (resources.cpus_per_task or 1) <= ranks_in_a_task:
        yield (
            "resources.cpus_per_task",
            f"is for a whole node under `launch: self`. Its {ranks_in_a_task} ranks get at most one CPU each, "
            f"{_OUTCOME}. Raise it, for example to {example}.",
        )


def _gets_cpus_another_way(job: Job, partition: Partition) -> bool:
    """Whether the job has whole nodes, or a directive asks for CPUs."""
    directives = partition.sbatch | job.sbatch
    # `exclusive: user` still shares a node among one's own jobs. A site that takes no request for GPUs gives them all.
    has_whole_nodes = directives.get("exclusive") is True or partition.gpu_request == "none"
    return has_whole_nodes or any(directives.get(name) for name in _DIRECTIVES_FOR_CPUS)


def _example(job: Job, partition: Partition) -> int:
    """A value for `cpus_per_task` that the partition would take."""
    resources = job.resources
    on_a_node = _CPUS_FOR_A_GPU * max(resources.gpus_per_node, resources.ranks_per_node)
    return min(on_a_node, partition.limits.cpus_per_node or on_a_node) // job.tasks_per_node
