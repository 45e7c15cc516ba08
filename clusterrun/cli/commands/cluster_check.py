"""`cluster check`: the cluster file, tried against SLURM and the file systems."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from clusterrun.admin.comparison import CheckResult, compare
from clusterrun.admin.lock_check import NoFlock, lock_problem
from clusterrun.backends.errors import SchedulerError, Unreachable
from clusterrun.backends.slurm.inventory import live_partitions, try_script
from clusterrun.cli import formatting, output
from clusterrun.errors import BadInput
from clusterrun.runs.usage.permissions import folder_problem
from clusterrun.spec.cluster import Cluster, Partition, unlisted_partition
from clusterrun.spec.job import Resources
from clusterrun.spec.plan import make_plan
from clusterrun.spec.reading.documents import Document, apply_overrides
from clusterrun.spec.sbatch.options import value_in_environment
from clusterrun.spec.sbatch.script import render_sbatch

_TRIAL = "the trial job"
_COLOURS = {"ok": "green", "note": "yellow", "error": "red"}


def check_cluster(cluster: Cluster, overrides: Sequence[str]) -> bool:
    """Prints each result as it comes, and returns whether none was an error."""
    has_error = False
    for result in _results(cluster, overrides):
        level = output.paint(f"{result.level:<6}", _COLOURS[result.level])
        print(f"{level}{result.subject}: {result.text}", flush=True)
        if result.level == "error":
            has_error = True
    return not has_error


def _results(cluster: Cluster, overrides: Sequence[str]) -> Iterator[CheckResult]:
    """Every check in turn. `overrides` go into each partition's trial job, to give it what the site requires."""
    given = apply_overrides(Document(Path(_TRIAL), {}), overrides)
    differences = list(compare(cluster, live_partitions()))
    runs_dir = Path(cluster.runs_dir or Path.cwd())
    # runs_dir is made by the first run. Until then, the nearest folder above it stands in.
    existing_dir = next(filter(os.path.exists, (runs_dir, *runs_dir.parents)))

    partitions: dict[str | None, Partition] = dict(cluster.partitions.items())
    for name, partition in (partitions or {None: unlisted_partition(cluster, None)}).items():
        yield from (result for result in differences if result.subject == name)
        yield _try_partition(cluster, name, partition, given, overrides, existing_dir)
    default = cluster.default_partition
    if default and cluster.partitions and default not in cluster.partitions:  # a list, whose entries must agree
        first = cluster.partitions[default.split(",")[0]]
        yield _try_partition(cluster, default, first, given, overrides, existing_dir)
    yield from (result for result in differences if result.subject not in partitions)
    yield _check_locks(runs_dir, existing_dir, is_set=bool(cluster.runs_dir))
    if usage_dir := cluster.usage_dir:
        problem = folder_problem(Path(usage_dir))
        yield CheckResult(
            "error" if problem else "ok", "usage_dir", problem or f"users can add summaries to {usage_dir}."
        )


def _try_partition(
    cluster: Cluster, name: str | None, partition: Partition, given: Document, overrides: Sequence[str], run_dir: Path
) -> CheckResult:
    """Asks sbatch whether it would take a partition's smallest job. Nothing is submitted."""
    subject = name or "default"
    resources = {"partition": name, **_smallest_job(partition)}
    for required in partition.require:
        key = ("resources" if required in Resources.model_fields else "sbatch", required)
        has_default = partition.sbatch.get(required) or getattr(partition.defaults, required, None)
        if not (given.get(key) or resources.get(required) or has_default or value_in_environment(required, os.environ)):
            return CheckResult("note", subject, f"not tried, as it requires {required}. Pass {'.'.join(key)}=VALUE.")
    try:
        trial = apply_overrides(Document(given.path, {"command": "true", "resources": resources}), overrides)
        plan = make_plan(trial, cluster, local=False)
        try_script(render_sbatch(plan, run_id="clusterrun-check", run_dir=run_dir, supervisor=["true"]))
    except Unreachable:
        raise
    except (BadInput, SchedulerError) as error:
        sentences = (line.strip().rstrip(".") for line in str(error).splitlines())
        return CheckResult("error", subject, ". ".join(filter(None, sentences)).replace(":. ", ": ") + ".")
    nodes = formatting.count(plan.job.resources.nodes, "node")
    gpus = formatting.count(plan.job.resources.gpus_per_node, "GPU")
    return CheckResult("ok", subject, f"sbatch would take a job of {nodes}, with {gpus} a node.")


def _smallest_job(partition: Partition) -> dict[str, object]:
    """What a job must add to the partition's defaults. It asks for a GPU where there are any, to try that request."""
    limits = partition.limits
    defaults = partition.defaults
    caps = [cap for cap in (limits.gpus_per_node, limits.gpus) if cap is not None]
    has_gpus = all(caps) if caps else bool(partition.gpu_types)
    needs_type = "gpu_type" in partition.require and not defaults.gpu_type
    needs_time = "time" in partition.require and not defaults.time
    needed = {
        "nodes": max(defaults.nodes, limits.min_nodes or 1),
        "gpus_per_node": max(defaults.gpus_per_node, limits.min_gpus_per_node or 0, int(has_gpus)),
        "gpu_type": next(iter(partition.gpu_types), None) if needs_type else None,
        "time": (limits.time or "1h") if needs_time else None,
    }
    return {key: value for key, value in needed.items() if key not in partition.forbid}


def _check_locks(runs_dir: Path, existing_dir: Path, *, is_set: bool) -> CheckResult:
    try:
        problem = lock_problem(existing_dir)
    except NoFlock as error:
        return CheckResult("note", "runs_dir", f"{runs_dir} has no flock ({error}), so runs there use lock files.")
    except OSError as error:
        return CheckResult(
            "error", "runs_dir", f"can't write to {existing_dir}: {error.strerror}. Set runs_dir to another."
        )
    if problem:
        return CheckResult(
            "error", "runs_dir", f"{runs_dir}: {problem}. Keep runs on a file system with working locks."
        )
    if not is_set:
        return CheckResult(
            "ok", "runs_dir", f"not set, so runs lie in each job's workdir. Locks work here, in {runs_dir}."
        )
    return CheckResult("ok", "runs_dir", f"locks work in {runs_dir}.")
