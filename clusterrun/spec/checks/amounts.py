"""The limits on what a job holds in all: its GPUs, and the CPUs and memory of a node, however it asks for them."""

import re
from collections.abc import Iterator, Mapping

from clusterrun.errors import Mistake
from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job
from clusterrun.spec.reading.units import format_memory, parse_memory
from clusterrun.spec.sbatch.directives import Directive
from clusterrun.spec.sbatch.request import requested


def excesses(job: Job, partition: Partition, where: str) -> Iterator[Mistake]:
    """Each amount that is over its limit. The directives are read as the script will have them, the site's too."""
    directives = requested(job, partition)
    yield from _too_many_gpus(job, partition, directives, where)
    yield from _too_many_cpus(job, partition, directives, where)
    yield from _too_much_memory(job, partition, directives, where)


def _too_many_gpus(
    job: Job, partition: Partition, directives: Mapping[str, Directive], where: str
) -> Iterator[Mistake]:
    limits = partition.limits
    nodes = job.resources.nodes
    by_task = job.tasks_per_node * _for_each_task(directives, "gres[/:]gpu")
    if limits.gpus_per_node is not None and by_task > limits.gpus_per_node:
        problem = f"which makes {by_task} GPUs on a node, but {where} allows {limits.gpus_per_node}."
        yield Mistake("sbatch.tres-per-task", f"{problem}\nAsk with resources.gpus_per_node instead.")
    if limits.gpus is None:
        return

    asked = max(job.resources.gpus_per_node, by_task)
    has_whole_nodes = directives.get("exclusive") is True
    held = max(asked, limits.gpus_per_node or 0) if has_whole_nodes else asked
    if nodes * held <= limits.gpus:
        return
    how = " as the job takes whole nodes," if held > asked else ""
    problem = f"which makes {nodes * held} GPUs in all,{how} but {where} allows {limits.gpus}."
    if held <= limits.gpus:
        yield Mistake("resources.nodes", f"{problem}\nPass resources.nodes={limits.gpus // held}.")
    elif held > asked:
        yield Mistake("sbatch.exclusive", f"{problem}\nPass sbatch.exclusive=false.")
    elif by_task > job.resources.gpus_per_node:
        yield Mistake("sbatch.tres-per-task", f"{problem}\nAsk with resources.gpus_per_node instead.")
    else:
        one_node = "resources.nodes=1 " if nodes > 1 else ""
        yield Mistake("resources.gpus_per_node", f"{problem}\nPass {one_node}resources.gpus_per_node={limits.gpus}.")


def _too_many_cpus(
    job: Job, partition: Partition, directives: Mapping[str, Directive], where: str
) -> Iterator[Mistake]:
    most = partition.limits.cpus_per_node
    if not most:
        return
    if job.tasks_per_node > most:
        yield Mistake("resources.tasks_per_node", f"but {where} allows {most}.\nPass resources.tasks_per_node={most}.")
        return
    for key, (each, count) in _cpu_requests(job, directives).items():
        if each * count > most:
            value = f"cpu={most // count}" if key == "sbatch.tres-per-task" else most // count
            problem = f"which makes {each * count} CPUs on a node, but {where} allows {most}."
            yield Mistake(key, f"{problem}\nPass {key}={value}.")


def _too_much_memory(
    job: Job, partition: Partition, directives: Mapping[str, Directive], where: str
) -> Iterator[Mistake]:
    most = parse_memory(partition.limits.memory or "0")
    if not most:
        return
    allowed = format_memory(most)
    if job.resources.memory and parse_memory(job.resources.memory) > most:
        yield Mistake("resources.memory", f"but {where} allows {allowed}.\nPass resources.memory={allowed}.")
    if re.fullmatch(r"\+?0+[KMGT]?B?", str(directives.get("mem-per-cpu")), re.IGNORECASE):  # SLURM makes it --mem=0
        problem = f"which is all of a node's memory, but {where} allows {allowed}."
        yield Mistake(("sbatch", "mem-per-cpu"), f"{problem}\nPass sbatch.mem-per-cpu=null resources.memory={allowed}.")
    shares = {
        "mem-per-cpu": max(each * count for each, count in _cpu_requests(job, directives).values()),
        "mem-per-gpu": job.resources.gpus_per_node,
    }
    for name, count in shares.items():
        # One that was converted from `resources.memory` is rounded up, and has been checked as that.
        is_written = directives.get(name) == (partition.sbatch | job.sbatch).get(name)
        total = _mebibytes(directives.get(name)) * count
        if is_written and total > most:
            problem = f"which makes {format_memory(total)} on a node, but {where} allows {allowed}."
            yield Mistake(("sbatch", name), f"{problem}\nPass sbatch.{name}={format_memory(most // count)}.")


def _cpu_requests(job: Job, directives: Mapping[str, Directive]) -> dict[str, tuple[int, int]]:
    """Each way of asking for CPUs, by key: how many it asks for, and how often that counts on a node."""
    return {
        "resources.cpus_per_task": (job.resources.cpus_per_task or 1, job.tasks_per_node),
        "sbatch.cpus-per-gpu": (_number(directives.get("cpus-per-gpu")), job.resources.gpus_per_node),
        "sbatch.tres-per-task": (_for_each_task(directives, "cpu"), job.tasks_per_node),
        "sbatch.mincpus": (_number(directives.get("mincpus")), 1),
    }


def _for_each_task(directives: Mapping[str, Directive], resource: str) -> int:
    """From a `tres-per-task` such as `cpu=4,gres/gpu:a100=2`. A resource without a number counts as one."""
    entry = rf"(?:^|,){resource}(?::[^:=,]*[a-z][^:=,]*)?(?:[:=]([0-9]{{1,9}}))?(?=,|$)"
    return sum(int(count or 1) for count in re.findall(entry, str(directives.get("tres-per-task")).lower()))


def _number(value: Directive) -> int:
    """0 for what is no number. sbatch refuses that itself."""
    return int(str(value)) if re.fullmatch(r"\+?[0-9]{1,9}", str(value)) else 0


def _mebibytes(value: Directive) -> int:
    try:
        return parse_memory(str(value).removeprefix("+"))
    except ValueError:
        return 0
