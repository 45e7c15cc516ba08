"""A plan, in the terms that workers and rules take."""

from __future__ import annotations

import glob
import math
import os
import secrets
from pathlib import Path

from clusterrun.records.attempt import Batch
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.orders import Launch
from clusterrun.spec.job import Job
from clusterrun.spec.plan import Plan
from clusterrun.spec.shell.placeholders import fill_text
from clusterrun.watchdog.resume_glob import Checkpoint, usable_checkpoints

_HEARTBEAT_SECONDS = 1.0


def workdir(job: Job) -> Path:
    """`setup` may have changed it."""
    return Path(os.environ.get("CLUSTERRUN_WORKDIR") or job.workdir)


def checkpoints_of(job: Job, run: RunDir, damaged: list[str]) -> list[Checkpoint]:
    if not job.resume:
        return []
    values = {name: glob.escape(value) for name, value in (job.vars | {"run_dir": str(run.path)}).items()}
    return usable_checkpoints(os.path.expanduser(fill_text(job.resume.glob, values)), workdir(job), damaged)  # noqa: PTH111


def launch_for(
    plan: Plan,
    run: RunDir,
    *,
    attempt: int,
    batch: Batch,
    nodes: tuple[str, ...],
    port: int,
    checkpoint: Checkpoint | None,
) -> Launch:
    job, watchdog = plan.job, plan.job.watchdog
    deadlines = (watchdog.step_timeout or math.inf, watchdog.pause_timeout, watchdog.startup_timeout)
    # A collective must outwait the watchdog, which can save a checkpoint first and name the culprit.
    longest_wait = max(watchdog.busy_timeout, watchdog.step_timeout or 0, *deadlines[1:])
    env = {
        "MASTER_ADDR": "127.0.0.1" if plan.local else plan.site.master_addr.replace("{node}", nodes[0]),
        "MASTER_PORT": port,
        "CLUSTERRUN_RUN_DIR": run.path,
        "CLUSTERRUN_ATTEMPT": attempt,
        "CLUSTERRUN_BATCH_SIZE": batch.size,
        "CLUSTERRUN_ACCUMULATION": batch.size and batch.accumulation,
        "CLUSTERRUN_BATCH_SCOPE": batch.size and job.batch.scope,
        "CLUSTERRUN_CHECKPOINT_DIR": run.checkpoints,
        "CLUSTERRUN_CHECKPOINT_EVERY_STEPS": job.checkpoint.every_steps,
        "CLUSTERRUN_CHECKPOINT_EVERY_SECONDS": None
        if job.checkpoint.every_steps
        else job.checkpoint.every_seconds or math.inf,
        "CLUSTERRUN_CHECKPOINT_KEEP": job.checkpoint.keep,
        "CLUSTERRUN_GROUP_TIMEOUT_SECONDS": math.ceil(longest_wait + job.checkpoint.timeout + 600),
        "CLUSTERRUN_GPUS_PER_NODE": job.resources.gpus_per_node,
        "CLUSTERRUN_WORLD_SIZE": job.world_size,
    }
    placeholders = {
        "run_dir": run.path,
        "attempt": attempt,
        "batch_size": batch.size,
        "accumulation": batch.accumulation,
    }
    return Launch(
        run_key=run.key,
        attempt=attempt,
        token=secrets.token_hex(6),
        command=job.command,
        resume_args=job.resume.args if job.resume and checkpoint else "",
        placeholders=job.vars | _texts(placeholders) | (checkpoint.placeholders() if checkpoint else {}),
        user_env=plan.site.env | job.env,
        env=_texts(env),
        workdir=str(workdir(job)),
        makes_own_ranks=job.launch == "self",
        nodes=nodes,
        tasks_per_node=job.tasks_per_node,
        heartbeat_seconds=max(0.2, min(_HEARTBEAT_SECONDS, min(deadlines) / 4)),
        supervisor_pid=os.getpid() if plan.local else None,
    )


def _texts(values: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}
