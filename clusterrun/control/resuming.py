"""Starts a run that failed or was cancelled again."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from clusterrun.backends.errors import SchedulerError
from clusterrun.control.preparing import render, snapshot_warnings, without_secrets
from clusterrun.control.reconcile import current_statuses
from clusterrun.control.starting import failure, require_means, send_to_queue, store
from clusterrun.control.waiting import folder_of, require_can_wait
from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.batch import Batch
from clusterrun.records.state import State
from clusterrun.runs import registry
from clusterrun.runs.code.selection import select_code
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import how_to_go_on
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan, recovery_policy, write_plan
from clusterrun.runs.provenance import changed_files, describe_changes, digest, read_provenance, record_provenance
from clusterrun.spec.checks.forbidden import check_variables
from clusterrun.spec.plan import Plan, with_overrides


def resume(journal: Journal, overrides: Sequence[str]) -> tuple[str, ...]:
    """Returns the plan's new warnings. The run keeps the batch that it had shrunk to, unless told another."""
    with journal.locked():
        status = journal.status()
        if status.state not in (State.FAILED, State.CANCELLED):
            raise BadInput(f"{status.id} is {status.state}. Only a run that failed or was cancelled can be resumed.")
        if status.in_own_job:
            raise BadInput(f"{status.id} ran in your own job, which clusterrun can't submit.\n{how_to_go_on(status)}")
        plan = _plan_to_resume_with(status, read_plan(journal.run), overrides)
        return resume_with(journal, plan, overrides, send_to_queue)


def resume_with(
    journal: Journal, plan: Plan, overrides: Sequence[str], hand_over: Callable[[Journal], None]
) -> tuple[str, ...]:
    """Takes an ended run up with `plan`, which `overrides` made of its old one. `hand_over` gives the run its job."""
    run = journal.run
    with journal.locked():
        status = journal.status()
        old_plan = read_plan(run)
        old_script = run.script.read_text(encoding="utf-8")
        require_means(plan)
        check_variables(plan.site, os.environ)  # the run takes this environment from now on
        batch = _batch_to_resume_with(status, plan, overrides)
        changed = _samples_per_step(plan, batch) != _samples_per_step(old_plan, status.batch)
        script = render(plan, status.id, run.path, waits=bool(status.waits_for))
        if status.waits_for:
            (earlier,) = current_statuses([folder_of(status.waits_for)])
            if earlier.state is not State.COMPLETED:
                require_can_wait(earlier, plan, script)
        snapshot = select_code(plan) if plan.job.snapshot else None
        provenance = read_provenance(run)
        new_code = changed_files(run, provenance) if provenance else {}

        journal.append(events.Resumed(without_secrets(overrides), batch, plan.job.gpus, changed, bool(plan.job.notify)))
        try:
            with _provenance_kept_on_failure(run):
                store(run, plan, script)
                if snapshot or old_plan.job.snapshot or plan.job.container != old_plan.job.container:
                    record_provenance(run, plan, snapshot)
                    if new_code:
                        attempt = len(status.attempts) + 1
                        text = f"{describe_changes(new_code)} `resume` took it up, from attempt {attempt} on."
                        journal.append(events.CodeChanged(attempt, new_code, text))
                hand_over(journal)
        except (SchedulerError, OSError) as error:
            journal.append(events.ResumeRefused(failure(error)))
            write_plan(run, old_plan)
            run.script.write_text(old_script, encoding="utf-8")
            raise BadInput(failure(error)) from error
        registry.follow_move(status.id, run)
    warnings = list(plan.warnings if overrides else ())
    if snapshot:
        warnings += ["Took a new snapshot: the run goes on with the code as it is now.", *snapshot_warnings(snapshot)]
    if new_code:
        warnings.append(describe_changes(new_code))
    if provenance and digest(Path(provenance.job_file)) not in ("", provenance.job_file_digest):
        warnings.append(
            f"{provenance.job_file} has changed, but a run keeps the job as it was submitted. "
            "To change it, pass KEY.PATH=VALUE to `resume`."
        )
    if status.life.trained:
        warnings.append("The training has completed, so only `after` runs again.")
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


@contextlib.contextmanager
def _provenance_kept_on_failure(run: RunDir) -> Iterator[None]:
    """A resume that is refused leaves the run with its old snapshot, and without the new one."""
    files = {path: path.read_bytes() if path.exists() else None for path in (run.provenance, run.uncommitted_diff)}
    old = read_provenance(run)
    try:
        yield
    except (SchedulerError, OSError):
        new = read_provenance(run)
        if new and new != old:
            shutil.rmtree(run.code(new.code_folder).path, ignore_errors=True)
            for path, text in files.items():
                if text is None:
                    path.unlink(missing_ok=True)
                else:
                    path.write_bytes(text)
        raise


def _batch_to_resume_with(status: RunStatus, plan: Plan, overrides: Sequence[str]) -> Batch:
    given = _keys_of(overrides)
    asked = plan.job.batch
    asked_to_detach = "attach" in given and plan.job.attach == "none"
    batch = status.batch
    size = asked.size if given & {"batch", "batch.size"} else batch.size
    # Whoever sets the batch by hand, or turns the integrations off, gets batches that are whole again.
    parts = 1 if given & {"batch", "batch.size"} or asked_to_detach else batch.parts
    if given & {"batch", "batch.accumulation"} or not (size and batch.effective):
        return Batch(size, asked.accumulation, parts)
    # A size alone is a shrink by hand: keep the effective batch where that can be done.
    accumulates = recovery_policy(plan).command_accumulates or any(
        attempt.outcome.accumulates for attempt in status.attempts
    )
    keeps = accumulates and batch.effective % size == 0
    return Batch(size, batch.effective // size if keeps else batch.accumulation, parts)


def _samples_per_step(plan: Plan, batch: Batch) -> int:
    return (batch.effective or 1) * (plan.job.world_size if plan.job.batch.scope == "rank" else 1)
