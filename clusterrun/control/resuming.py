"""Starts a run that failed or was cancelled again."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from clusterrun.backends.errors import SchedulerError
from clusterrun.backends.submission import send
from clusterrun.control.preparing import render, without_secrets
from clusterrun.control.starting import failure, require_means, store
from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.batch import Batch
from clusterrun.records.state import State
from clusterrun.runs import registry
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan, recovery_policy, write_plan
from clusterrun.runs.provenance import changed_files, describe_changes, digest, read_provenance
from clusterrun.spec.plan import Plan, with_overrides


def resume(journal: Journal, overrides: Sequence[str]) -> tuple[str, ...]:
    """Returns the plan's new warnings. The run keeps the batch that it had shrunk to, unless told another."""
    run = journal.run
    with journal.locked():
        status = journal.status()
        if status.state not in (State.FAILED, State.CANCELLED):
            raise BadInput(f"{status.id} is {status.state}. Only a run that failed or was cancelled can be resumed.")
        old_plan = read_plan(run)
        old_script = run.script.read_text(encoding="utf-8")
        plan = _plan_to_resume_with(status, old_plan, overrides)
        require_means(plan)
        batch = _batch_to_resume_with(status, plan, overrides)
        changed = _samples_per_step(plan, batch) != _samples_per_step(old_plan, status.batch)
        script = render(plan, status.id, run.path)

        journal.append(events.Resumed(without_secrets(overrides), batch, plan.job.gpus, changed, bool(plan.job.notify)))
        try:
            store(run, plan, script)
            send(journal, os.environ)
        except (SchedulerError, OSError) as error:
            journal.append(events.ResumeRefused(failure(error)))
            write_plan(run, old_plan)
            run.script.write_text(old_script, encoding="utf-8")
            raise BadInput(failure(error)) from error
        registry.follow_move(status.id, run)
    warnings = [*(plan.warnings if overrides else ()), *_changes_since_submission(run)]
    if changed:
        warnings.append("The effective batch differs from what the run has used so far.")
    return tuple(warnings)


def _plan_to_resume_with(status: RunStatus, old: Plan, overrides: Sequence[str]) -> Plan:
    """The overrides are checked against the size that the run has shrunk to, not the one that it was submitted with."""
    if not overrides:
        return old
    size = status.batch.size
    if size == old.job.batch.size or _keys_of(overrides) & {"batch", "batch.size"}:
        return with_overrides(old, overrides)
    try:
        return with_overrides(old, [f"batch.size={size}", *overrides])
    except BadInput as error:
        if "batch.size" not in str(error):
            raise
        raise BadInput(
            f"{error}\nThe run has shrunk to batch.size={size}, and keeps that unless told another."
        ) from None


def _keys_of(overrides: Sequence[str]) -> set[str]:
    return {override.split("=")[0].strip() for override in overrides}


def _changes_since_submission(run: RunDir) -> Iterator[str]:
    if provenance := read_provenance(run):
        if changed := changed_files(provenance):
            yield describe_changes(changed)
        if digest(Path(provenance.job_file)) not in ("", provenance.job_file_digest):
            yield (
                f"{provenance.job_file} has changed, but a run keeps the job as it was submitted. "
                "To change it, pass KEY.PATH=VALUE to `resume`."
            )


def _batch_to_resume_with(status: RunStatus, plan: Plan, overrides: Sequence[str]) -> Batch:
    given = _keys_of(overrides)
    asked = plan.job.batch
    batch = status.batch
    size = asked.size if given & {"batch", "batch.size"} else batch.size
    if given & {"batch", "batch.accumulation"} or not (size and batch.effective):
        return Batch(size, asked.accumulation)
    # A size alone is a shrink by hand: keep the effective batch where that can be done.
    accumulates = recovery_policy(plan).command_accumulates or any(
        attempt.outcome.accumulates for attempt in status.attempts
    )
    keeps = accumulates and batch.effective % size == 0
    return Batch(size, batch.effective // size if keeps else batch.accumulation)


def _samples_per_step(plan: Plan, batch: Batch) -> int:
    return (batch.effective or 1) * (plan.job.world_size if plan.job.batch.scope == "rank" else 1)
