"""Start a run that failed or was cancelled again."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from clusterrun.backends.slurm.commands import SlurmError
from clusterrun.backends.submission import send
from clusterrun.control.preparing import render, without_secrets
from clusterrun.control.starting import failure, require_means, store
from clusterrun.errors import BadInput
from clusterrun.records.attempt import Batch, State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan, rules_of
from clusterrun.runs.provenance import changed_files, describe_changes, digest, read_provenance
from clusterrun.spec.plan import Plan, with_overrides


def resume(journal: Journal, overrides: Sequence[str]) -> tuple[str, ...]:
    """Returns the plan's new warnings. The run keeps the batch that it had shrunk to, unless told another."""
    run = journal.run
    with journal.locked():
        status, old = journal.status(), read_plan(run)
        if status.state not in (State.FAILED, State.CANCELLED):
            raise BadInput(f"{status.id} is {status.state}. Only a run that failed or was cancelled can be resumed.")
        plan = with_overrides(old, overrides) if overrides else old
        require_means(plan)
        batch, old_script = _batch_to_resume_with(status, plan, overrides), run.script.read_text(encoding="utf-8")
        store(run, plan, render(plan, status.id, run.path))
        changed = _samples_per_step(plan, batch) != _samples_per_step(old, status.batch)
        journal.append(
            "resumed",
            overrides=without_secrets(overrides),
            batch=batch,
            gpus=plan.job.gpus,
            effective_batch_changed=changed,
            notifies=bool(plan.job.notify),
        )
        try:
            send(journal, os.environ)
        except SlurmError as error:
            store(run, old, old_script)
            journal.append("resume_refused", reason=failure(error))
            raise BadInput(failure(error)) from error
    warnings = [*(plan.warnings if overrides else ()), *_changes_since_submission(run)]
    if changed:
        warnings.append("The effective batch differs from what the run has used so far.")
    return tuple(warnings)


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
    given = {override.split("=")[0].strip() for override in overrides}
    asked, batch = plan.job.batch, status.batch
    size = asked.size if given & {"batch", "batch.size"} else batch.size
    if given & {"batch", "batch.accumulation"} or not (size and batch.effective):
        return Batch(size, asked.accumulation)
    # A size alone is a shrink by hand: keep the effective batch where that can be done.
    accumulates = rules_of(plan).command_accumulates or any(attempt.outcome.accumulates for attempt in status.attempts)
    keeps = accumulates and batch.effective % size == 0
    return Batch(size, batch.effective // size if keeps else batch.accumulation)


def _samples_per_step(plan: Plan, batch: Batch) -> int:
    return (batch.effective or 1) * (plan.job.world_size if plan.job.batch.scope == "rank" else 1)
