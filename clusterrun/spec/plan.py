"""A plan: a job, resolved against the cluster file and checked. It is all that a run needs to know.

`load_plan` reads the job file, applies the command line's overrides, chooses the partition, fills in its defaults, and
runs the checks in `checks/`. The plan is frozen at submission and stored in the run directory as plan.json. The script
is rendered from it (`sbatch/script.py`), and every attempt reads it, so a later edit of either file changes no run.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from clusterrun.errors import BadInput, Mistake
from clusterrun.spec.checks.advice import advise
from clusterrun.spec.checks.container_needs import check_container
from clusterrun.spec.checks.forbidden import check_variables, forbidden_keys
from clusterrun.spec.checks.limits import breaches, capped_memory, missing_requirements, place_of, with_defaults
from clusterrun.spec.checks.mistakes import check_job, check_site
from clusterrun.spec.checks.policy import apply_policy
from clusterrun.spec.cluster import ROUTES, Cluster, Partition, Route, Signature
from clusterrun.spec.cluster_files import expand_path, load_cluster
from clusterrun.spec.container import ContainerSection, completed
from clusterrun.spec.job import Job
from clusterrun.spec.partition_choice import Chosen, choose_partitions, combined
from clusterrun.spec.reading.documents import Document, apply_overrides, read_document
from clusterrun.spec.reading.validation import validate
from clusterrun.spec.reading.values import Section
from clusterrun.spec.sbatch.request import requested


class Site(Partition):
    """The chosen partition, with what the cluster file says of every run."""

    partition_name: str | None = None
    runs_dir: Path | None = None
    usage_dir: Path | None = None
    routes: tuple[Route, ...] = ROUTES
    max_idle_seconds: float | None = None
    signatures: tuple[Signature, ...] = ()


class Plan(Section):
    job: Job
    site: Site
    job_file: Path
    warnings: tuple[str, ...] = ()
    local: bool = False
    # What the plan was made from, so that `with_overrides` can make it again.
    source: dict[str, Any] = Field(repr=False)
    cluster: Cluster = Field(repr=False)


def load_plan(job_file: Path, overrides: Sequence[str] = (), *, local: bool) -> Plan:
    """The plan for a job file and its `key.path=value` overrides. Raises BadInput."""
    document = apply_overrides(read_document(job_file, example="command: python train.py"), overrides)
    return make_plan(document, load_cluster(), local=local)


def with_overrides(plan: Plan, overrides: Sequence[str]) -> Plan:
    """The plan changed by `overrides` alone: neither the job file nor the cluster file is read again."""
    return make_plan(apply_overrides(Document(plan.job_file, plan.source), overrides), plan.cluster, local=plan.local)


def make_plan(document: Document, cluster: Cluster, *, local: bool, allocated: bool = False) -> Plan:
    """Validates a job, and resolves it against the cluster. Raises BadInput.

    A local run uses no partition. An `allocated` one has its resources already, from the user's own job.
    """
    job_file = Path(os.path.abspath(document.path))  # noqa: PTH100 (`resolve` would follow a link to another folder)
    written = validate(Job, document, document.data | {"name": document.data.get("name") or job_file.stem})
    _require_settled(written, document)
    job = written  # `written` stays without the partition's defaults, so that other partitions can be tried
    partition = Partition()
    try:
        written = written.model_copy(update={"workdir": _workdir(written.workdir, job_file.parent)})
        chosen: Chosen = {None: Partition()} if local else choose_partitions(cluster, written, os.environ)
        for name, partition in chosen.items():
            job = with_defaults(written, partition, name)
            _check_against(partition, name, written, cluster)
        name, partition = combined(chosen, written)
        job = with_defaults(written, partition, name)
        check_variables(partition, os.environ)
        check_site(partition)
        check_job(job)
        job = job.model_copy(update={"container": _container(written, partition)})
        doubts = check_container(job, partition, local=local)
        policy = cluster.policy.model_copy(update={"routes": ROUTES}) if local else partition.policy
        job, capped_values = apply_policy(job, policy)
    except Mistake as mistake:
        raise document.explain(mistake, _default_of(mistake.key, job, partition)) from None

    cluster_wide = {
        "partition_name": name,
        "runs_dir": cluster.runs_dir,
        "usage_dir": None if local else cluster.usage_dir,
        "policy": policy,
        "routes": policy.routes,
        "max_idle_seconds": policy.max_idle,
        "signatures": cluster.signatures,
    }
    warnings = advise(job, partition, document, asks_slurm=not (local or allocated))
    remarks = (*capped_values, *capped_memory(written, job, partition), *doubts)
    warnings += [document.describe(each.key, str(each)) for each in remarks]
    return Plan(
        job=job,
        site=Site.model_validate(dict(partition) | cluster_wide),
        job_file=job_file,
        warnings=tuple(warnings),
        local=local,
        source=document.data | {"workdir": str(job.workdir)},
        cluster=cluster,
    )


def _require_settled(job: Job, document: Document) -> None:
    if job.unsettled:
        entries = "".join(f"\n  {entry}" for entry in job.unsettled)
        raise BadInput(
            f"{document.origin(('unsettled',))}: this job may not do what the imported script did:{entries}\n"
            "Settle each of these lines of the script, then delete its entry under `unsettled`."
        )


def _workdir(written: Path, folder: Path) -> Path:
    """The job's `workdir` as an absolute path. `folder` is the job file's."""
    try:
        path = folder / written
        # `~` and variables are expanded, unless a folder really has that name.
        if not os.path.isdir(path):  # noqa: PTH112
            path = folder / expand_path(str(written))
    except ValueError as error:
        raise Mistake("workdir", str(error)) from None
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a closed folder)
        raise Mistake(
            "workdir", f"but {path} is not a folder.\nCreate it, or give its path from the job file's folder."
        )
    return path.resolve() if ".." in path.parts else path


def _check_against(partition: Partition, name: str | None, written: Job, cluster: Cluster) -> None:
    """Raises Mistake unless this one partition would take the job."""
    job = with_defaults(written, partition, name)
    for forbidden in forbidden_keys(written, partition, place_of(job), is_listed=bool(cluster.partitions)):
        raise forbidden
    for breach in breaches(job, partition):
        raise Mistake(breach.key, f"{breach}{_other_partitions(written, cluster)}")
    for missing in missing_requirements(job, partition):
        raise missing


def _container(written: Job, partition: Partition) -> ContainerSection | None:
    """The job's container with the partition's defaults, or None for a job that runs on the host."""
    by_default = partition.container_by_default and not written.declines_container
    if not (written.container or by_default):
        return None
    return completed(written.container or ContainerSection(), partition.container)


def _default_of(key: tuple[str, ...], job: Job, partition: Partition) -> object:
    """The value at fault may be a partition's default, which the job file doesn't show."""
    if key[0] == "resources":
        return getattr(job.resources, key[-1])
    return requested(job, partition).get(key[-1]) if key[0] == "sbatch" else None


def _other_partitions(written: Job, cluster: Cluster) -> str:
    """A sentence for a refused job, which names the partitions whose limits and `forbid` it would meet."""
    willing = [
        name
        for name, partition in cluster.partitions.items()
        if not any(breaches(with_defaults(written, partition, name), partition))
        and not any(forbidden_keys(written, partition, name, is_listed=True))
    ]
    if willing:
        return f" These partitions would take the job: {', '.join(willing)} (pass resources.partition={willing[0]})."
    if cluster.partitions:
        return " No partition would take the job as it is: see `clusterrun cluster show`."
    return ""
