"""The directives that ask SLURM for a plan's allocation."""

import math
from pathlib import Path

from clusterrun.spec.job import Job
from clusterrun.spec.plan import Plan, Site
from clusterrun.spec.reading.units import format_memory, parse_memory
from clusterrun.spec.sbatch.directives import MEMORY_DIRECTIVES, Directive


def directives_for(plan: Plan, *, run_id: str, run_dir: Path) -> dict[str, str | bool]:
    """Ours, then the site's over them, then the job's."""
    job, site, resources = plan.job, plan.site, plan.job.resources
    gpus = _gpus(job, site)
    memory = _memory(job, site)
    ours: dict[str, Directive] = {
        "job-name": run_id,
        "partition": site.slurm_partition,
        "nodes": str(resources.nodes),
        "ntasks-per-node": str(job.tasks_per_node),
        **gpus,
        "cpus-per-task": str(resources.cpus_per_task) if resources.cpus_per_task else None,
        **memory,
        "time": resources.time,
        "chdir": str(run_dir),
        "output": "slurm-%j.log",
        "open-mode": "append",
        "requeue": job.recovery.via != "none",
    }

    # SLURM refuses two ways of asking for one thing, so the site's way yields to the job's.
    of_site = dict(site.sbatch)
    asks_for_memory = any(value and of_site.get(name, value) for name, value in memory.items())
    if asks_for_memory or any(job.sbatch.get(name) for name in MEMORY_DIRECTIVES):
        of_site = {name: value for name, value in of_site.items() if name not in MEMORY_DIRECTIVES or value is None}
    if resources.cpus_per_task:
        of_site.pop("cpus-per-gpu", None)
    if not resources.gpus_per_node:
        of_site = {name: value for name, value in of_site.items() if name not in ("cpus-per-gpu", "mem-per-gpu")}

    added = of_site | job.sbatch
    merged = ours | added
    for name, separator in (("gres", ","), ("constraint", "&")):
        if gpus.get(name) and isinstance(extra := added.get(name), str) and extra != gpus[name]:
            merged[name] = f"{gpus[name]}{separator}{f'({extra})' if '|' in extra and '[' not in extra else extra}"
    if "requeue" not in site.routes:
        merged["requeue"] = False
    return {name: value for name, value in merged.items() if value is not None}


def _gpus(job: Job, site: Site) -> dict[str, Directive]:
    count, kind = job.resources.gpus_per_node, job.resources.gpu_type
    if not count:
        return {}
    kind = kind and site.gpu_types.get(kind, kind)
    amount = f"{kind}:{count}" if kind and site.gpu_type_request == "name" else str(count)
    return {
        "gres": f"gpu:{amount}" if site.gpu_request == "gres" else None,
        "gpus-per-node": amount if site.gpu_request == "gpus-per-node" else None,
        "constraint": kind if site.gpu_type_request == "constraint" else None,
    }


def _memory(job: Job, site: Site) -> dict[str, Directive]:
    resources = job.resources
    if resources.memory is None or site.memory_request == "none":
        return {}
    total = parse_memory(resources.memory)
    cpus = job.tasks_per_node * (resources.cpus_per_task or 1)
    cpus_per_gpu = str((site.sbatch | job.sbatch).get("cpus-per-gpu"))
    if cpus_per_gpu.isdecimal() and resources.gpus_per_node and not resources.cpus_per_task:
        cpus = resources.gpus_per_node * int(cpus_per_gpu)
    shares = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": resources.gpus_per_node}[site.memory_request]
    if not total or not shares:
        return {"mem": resources.memory}
    return {site.memory_request: format_memory(math.ceil(total / shares))}
