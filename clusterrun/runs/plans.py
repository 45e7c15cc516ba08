"""The job as it was submitted. Every restart uses this, whatever has become of the job file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping

from clusterrun.records.decisions import Route
from clusterrun.rules.recovery import Policy
from clusterrun.rules.stalls.deadlines import Timeouts
from clusterrun.runs.files import read_json, write_json
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.orders import Container
from clusterrun.spec.job import Job
from clusterrun.spec.plan import Plan
from clusterrun.spec.shell.placeholders import fill_text, uses

_ASSIGNMENT = re.compile(r"(?<![^\s;&|(])([A-Za-z_]\w*)=")


def write_plan(run: RunDir, plan: Plan) -> None:
    write_json(run.plan, {"plan": plan.model_dump(mode="json")}, durable=True)


def read_plan(run: RunDir) -> Plan:
    stored = read_json(run.plan)["plan"]
    stored["job"].setdefault("attach", "none")  # a run from before this key goes on as it began
    cluster = stored["cluster"]
    for entry in cluster["partitions"].values():
        entry.setdefault("policy", cluster["policy"])  # from before a partition had its own
    return Plan.model_validate(stored)


def write_environment(run: RunDir, env: Mapping[str, str]) -> None:
    write_json(run.environment, {"env": dict(env)}, durable=True)


def read_environment(run: RunDir) -> dict[str, str]:
    """The submitter's, kept for as long as the run lives."""
    return dict(read_json(run.environment)["env"])


def container_of(job: Job) -> Container | None:
    """The container that the job's commands run in, if it has one."""
    section = job.container
    if not section:
        return None
    assert section.image and section.runtime  # a plan has both
    return Container(
        image=section.image,
        runtime=section.runtime,
        workdir=str(job.workdir),
        mounts=section.mounts,
        checkpoint_folder=_checkpoint_folder(job),
        env_names=tuple(job.env),
        setup_names=tuple(_ASSIGNMENT.findall("\n".join(job.setup))),
    )


def _checkpoint_folder(job: Job) -> str:
    """The folders of `resume.glob` up to the first that has a wildcard or a placeholder."""
    if not job.resume:
        return ""
    fixed_start = re.split(r"[*?[{]", fill_text(job.resume.glob, job.vars))[0]
    return str(job.workdir / os.path.expanduser(os.path.dirname(fixed_start)))  # noqa: PTH111, PTH120


def timeouts_of(plan: Plan) -> Timeouts:
    watchdog = plan.job.watchdog
    return Timeouts(
        watchdog.step_timeout,
        watchdog.pause_timeout,
        watchdog.startup_timeout,
        watchdog.busy_timeout,
        longest_idle=plan.site.max_idle_seconds or math.inf,
    )


def recovery_policy(plan: Plan) -> Policy:
    job = plan.job
    return Policy(
        via=job.recovery.via,
        on_hang=job.recovery.on_hang,
        max_retries=job.recovery.max_retries,
        max_attempts=job.recovery.max_attempts,
        least_size=job.batch.min,
        size_multiple=job.world_size if job.batch.scope == "global" else 1,
        allow_effective_change=job.batch.allow_effective_change,
        passes_size=uses(job.command, job.env, "batch_size"),
        passes_accumulation=uses(job.command, job.env, "accumulation"),
        routes=(Route.RELAUNCH,) if plan.local else tuple(map(Route, plan.site.routes)),
    )
