"""What a job asks a partition for, as directives. The script is written from them, and the limits read them."""

import math

from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job
from clusterrun.spec.reading.units import format_memory, parse_memory
from clusterrun.spec.sbatch.directives import MEMORY_DIRECTIVES, Directive


def requested(job: Job, site: Partition, of_the_run: dict[str, Directive] | None = None) -> dict[str, Directive]:
    """Those that follow from `resources`, then `of_the_run`, overridden by the site's, and then by the job's."""
    resources = job.resources
    gpus = _gpu_directives(job, site)
    memory = _memory_directives(job, site)
    derived: dict[str, Directive] = {
        "partition": site.slurm_partition,
        "nodes": str(resources.nodes),
        "ntasks-per-node": str(job.tasks_per_node),
        **gpus,
        "cpus-per-task": str(resources.cpus_per_task) if resources.cpus_per_task else None,
        **memory,
        "time": resources.time,
    }
    written = _site_directives(job, site, memory) | job.sbatch
    merged = derived | (of_the_run or {}) | written

    # A written `gres` or `constraint` joins the request for GPUs, and doesn't replace it.
    for name, separator in (("gres", ","), ("constraint", "&")):
        extra = written.get(name)
        if gpus.get(name) and isinstance(extra, str) and extra != gpus[name]:
            if "|" in extra and "[" not in extra:
                extra = f"({extra})"
            merged[name] = f"{gpus[name]}{separator}{extra}"
    return merged


def _site_directives(job: Job, site: Partition, memory: dict[str, Directive]) -> dict[str, Directive]:
    """The site's directives, less those that clash with the job: SLURM refuses two ways of asking for one thing."""
    directives = dict(site.sbatch)
    # `resources.memory` asks for nothing where the site has removed its directive, as with `mem: null`.
    asks_for_memory = any(value and directives.get(name, value) for name, value in memory.items())
    if asks_for_memory or any(job.sbatch.get(name) for name in MEMORY_DIRECTIVES):
        for name in MEMORY_DIRECTIVES:
            if directives.get(name) is not None:
                del directives[name]
    if job.resources.cpus_per_task or not job.resources.gpus_per_node:
        directives.pop("cpus-per-gpu", None)
    if not job.resources.gpus_per_node:
        directives.pop("mem-per-gpu", None)
    return directives


def _gpu_directives(job: Job, site: Partition) -> dict[str, Directive]:
    """The job's GPUs, asked for in the site's way."""
    count = job.resources.gpus_per_node
    if not count:
        return {}
    kind = job.resources.gpu_type
    if kind in site.gpu_types:
        kind = site.gpu_types[kind]  # SLURM's name for it
    typed = f"{kind}:" if kind and site.gpu_type_request == "name" else ""
    way = site.gpu_request
    directives: dict[str, Directive] = {
        "gres": f"gpu:{typed}{count}" if way == "gres" else None,
        "gpus-per-node": f"{typed}{count}" if way == "gpus-per-node" else None,
        "gpus-per-task": f"{typed}{count // job.tasks_per_node}" if way == "gpus-per-task" else None,
        "constraint": kind if site.gpu_type_request == "constraint" else None,
    }
    # A job that asks for no GPUs gets them only with the whole node. SLURM refuses that beside --oversubscribe.
    if way == "none" and not (site.sbatch | job.sbatch).get("oversubscribe"):
        directives["exclusive"] = True
    return directives


def _memory_directives(job: Job, site: Partition) -> dict[str, Directive]:
    """`resources.memory`, asked for in the site's way: for each node, each CPU or each GPU."""
    resources = job.resources
    if resources.memory is None or site.memory_request == "none":
        return {}
    total = parse_memory(resources.memory)
    cpus = job.tasks_per_node * (resources.cpus_per_task or 1)
    cpus_per_gpu = str((site.sbatch | job.sbatch).get("cpus-per-gpu"))
    if cpus_per_gpu.isdecimal() and resources.gpus_per_node and not resources.cpus_per_task:
        cpus = resources.gpus_per_node * int(cpus_per_gpu)
    shares = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": resources.gpus_per_node}[site.memory_request]
    if not total or not shares:  # all of a node's memory, or no GPU to share it among
        return {"mem": resources.memory}
    return {site.memory_request: format_memory(math.ceil(total / shares))}
