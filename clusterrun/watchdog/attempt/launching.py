"""From a plan to what an attempt's workers are started with."""

from __future__ import annotations

import math
import os
import secrets
from pathlib import Path, PurePosixPath

from clusterrun.errors import BadInput
from clusterrun.probe.code.index import CHANGED_VARIABLE, INDEX_VARIABLE, WRITTEN_VARIABLE
from clusterrun.probe.divergence.guard import ON_NAN_VARIABLE
from clusterrun.probe.frameworks.attaching import ATTACH_VARIABLE
from clusterrun.probe.frameworks.batch_plan import FIRST_ACCUMULATION_VARIABLE, GROWS_VARIABLE, PARTS_VARIABLE
from clusterrun.probe.restarts.held_saves import HOLD_VARIABLE, LAST_CHECKPOINT_VARIABLE
from clusterrun.records.batch import Batch
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.orders import Launch
from clusterrun.runs.plans import container_of, recovery_policy
from clusterrun.runs.provenance import read_provenance
from clusterrun.runs.resume_glob import FoundCheckpoint, pattern_of, usable_checkpoints
from clusterrun.spec.job import Job
from clusterrun.spec.plan import Plan

_HEARTBEAT_SECONDS = 1.0


def workdir(job: Job) -> Path:
    """Where the program runs: the job's `workdir`, or wherever `setup` went from there."""
    return Path(os.environ.get("CLUSTERRUN_WORKDIR") or job.workdir)


def checkpoints_of(job: Job, run: RunDir, damaged: list[str]) -> list[FoundCheckpoint]:
    if not job.resume:
        return []
    return usable_checkpoints(pattern_of(job, run), workdir(job), damaged)


def launch_for(
    plan: Plan,
    run: RunDir,
    *,
    run_id: str,
    attempt: int,
    batch: Batch,
    nodes: tuple[str, ...],
    address: str,
    port: int,
    checkpoint: FoundCheckpoint | None,
    resumed_after: int = 0,
    holds_saves: bool = False,
    last_saved: PurePosixPath | None = None,
) -> Launch:
    """With `holds_saves`, the program can't destroy a checkpoint, such as `last_saved`, until its start is judged."""
    job = plan.job
    watchdog = job.watchdog
    deadlines = (watchdog.step_timeout or math.inf, watchdog.pause_timeout, watchdog.startup_timeout)
    # A collective must outwait the watchdog, which can save a checkpoint first and name the culprit.
    longest_wait = max(watchdog.busy_timeout, watchdog.step_timeout or 0, *deadlines[1:])
    every_seconds = None if job.checkpoint.every_steps else job.checkpoint.every_seconds or math.inf
    policy = recovery_policy(plan)
    env = {
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "CLUSTERRUN_RUN_DIR": run.path,
        "CLUSTERRUN_RUN_ID": run_id,
        "CLUSTERRUN_ATTEMPT": attempt,
        "CLUSTERRUN_RESUMED_AFTER": resumed_after,
        "CLUSTERRUN_BATCH_SIZE": batch.size,
        "CLUSTERRUN_ACCUMULATION": batch.size and batch.accumulation,
        PARTS_VARIABLE: batch.parts if batch.parts > 1 else None,
        FIRST_ACCUMULATION_VARIABLE: batch.size and job.batch.accumulation,
        GROWS_VARIABLE: 1 if policy.passes_size and not policy.passes_accumulation else None,
        ATTACH_VARIABLE: job.attach,
        "CLUSTERRUN_BATCH_SCOPE": batch.size and job.batch.scope,
        "CLUSTERRUN_CHECKPOINT_DIR": run.checkpoints,
        "CLUSTERRUN_CHECKPOINT_EVERY_STEPS": job.checkpoint.every_steps,
        "CLUSTERRUN_CHECKPOINT_EVERY_SECONDS": every_seconds,
        HOLD_VARIABLE: run.attempt(attempt).held_checkpoints if holds_saves else None,
        LAST_CHECKPOINT_VARIABLE: last_saved if holds_saves else None,
        "CLUSTERRUN_CHECKPOINT_KEEP": job.checkpoint.keep,
        "CLUSTERRUN_GROUP_TIMEOUT_SECONDS": math.ceil(longest_wait + job.checkpoint.timeout + 600),
        ON_NAN_VARIABLE: "stop" if job.recovery.stops_on_nan else "report",
        "CLUSTERRUN_GPUS_PER_NODE": job.resources.gpus_per_node,
        "CLUSTERRUN_WORLD_SIZE": job.world_size,
        "CLUSTERRUN_CHECKPOINT_GIVEN": checkpoint and checkpoint.path,
    }
    snapshot = ""
    provenance = read_provenance(run)
    if provenance and provenance.code_folder:
        code = run.code(provenance.code_folder)
        env[INDEX_VARIABLE] = code.index
        env[WRITTEN_VARIABLE] = run.code_written
        env[CHANGED_VARIABLE] = run.attempt(attempt).changed_code
        snapshot = str(code.path) if provenance.snapshot else ""
    if job.snapshot and not (snapshot and code.index.exists()):
        raise BadInput(f"The run's snapshot is missing from {run.path}. `clusterrun resume` takes a new one.")
    placeholders = {
        "run_dir": run.path,
        "attempt": attempt,
        "batch_size": batch.size,
        "accumulation": batch.accumulation,
    }
    of_the_checkpoint = checkpoint.placeholders() if checkpoint else {}
    return Launch(
        run_key=run.key,
        attempt=attempt,
        token=secrets.token_hex(6),
        command=job.command,
        resume_args=job.resume.args if job.resume and checkpoint else "",
        # A job file that has its own `vars.run_id` keeps it.
        placeholders={"run_id": run_id} | job.vars | _texts(placeholders) | of_the_checkpoint,
        user_env=plan.site.env | job.env,
        env=_texts(env),
        workdir=str(workdir(job)),
        makes_own_ranks=job.launch == "self",
        nodes=nodes,
        tasks_per_node=job.tasks_per_node,
        heartbeat_seconds=max(0.2, min(_HEARTBEAT_SECONDS, min(deadlines) / 4)),
        supervisor_pid=os.getpid() if plan.local else None,
        job_pid=os.getppid() if plan.local else None,
        snapshot=snapshot,
        container=container_of(job),
    )


def _texts(values: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}
