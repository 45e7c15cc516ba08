"""What to try next, for each way that a run can end or be troubled."""

from __future__ import annotations

from clusterrun.cli.views import summary
from clusterrun.records.attempt import Attempt, Stage
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Action
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import how_to_go_on


def next_steps(run: RunStatus) -> list[str]:
    """Sentences, each followed by its command where it has one."""
    if run.state is State.FAILED:
        attempt = summary.fatal_attempt(run)
    else:
        attempt = next(filter(summary.troubled, reversed(run.attempts)), None)
    steps = [advice] if attempt and (advice := advice_for(run, attempt)) else []
    if run.state not in (State.FAILED, State.CANCELLED):
        return steps
    if phase := summary.fatal_phase(run):
        steps += [f"For all that `{phase.name}` printed:", f"clusterrun logs {run.id}"]
    if run.in_own_job:
        return [*steps, how_to_go_on(run)]
    if run.waits_for:
        return [*steps, f"To wait again, once {run.waits_for.id} is on its way:", f"clusterrun resume {run.id}"]
    if run.state is State.FAILED and _may_need_another_job_file(attempt):
        steps.append("`resume` does not read the job file again: submit that anew, or pass KEY.PATH=VALUE.")
    has_run = any(each.outcome.steps for each in run.attempts)
    lead = "To go on, from the program's last checkpoint if it has one:" if has_run else "To start it again:"
    if run.life.trained:
        lead = "The training has completed. To repeat only `after`:"
    return [*steps, lead, f"clusterrun resume {run.id}"]


def _may_need_another_job_file(attempt: Attempt | None) -> bool:
    """True of a failure before any step, and of a stop by a check, such as for an option that had no effect."""
    if attempt is None or not attempt.outcome.steps:
        return True
    return attempt.diagnosis is not None and bool(attempt.diagnosis.stop_reason)


def advice_for(run: RunStatus, attempt: Attempt) -> str:
    diagnosis = attempt.diagnosis
    if diagnosis is None:
        return ""
    if told := diagnosis.advice or (attempt.decision and attempt.decision.advice):
        return told
    if diagnosis.cause is Cause.ERROR and (alike := _earlier_alike(run, attempt)):
        return f"Attempt {alike.number} met the same error, so a restart alone does not get past it. Mend the error."
    if diagnosis.stage is Stage.BEFORE_DATA and attempt.action is Action.RESTART:
        return "Memory that is short before any batch is often held by another process, or by a loaded checkpoint."
    if diagnosis.stage is Stage.VALIDATION and attempt.action is Action.STOP:
        return "It is validation that does not fit. Lower the program's own batch size for it, or cut its long samples."
    if diagnosis.stage is Stage.AFTER_TRAINING and diagnosis.cause is Cause.ERROR:
        return "The error came after the program had left its training loop, so its checkpoints may be complete."
    if diagnosis.cause is Cause.OUT_OF_MEMORY:
        return _about_memory(run, attempt)
    if diagnosis.cause is Cause.TIME_LIMIT and attempt.outcome.further:
        return ""
    return diagnosis.cause.traits.advice


def _earlier_alike(run: RunStatus, attempt: Attempt) -> Attempt | None:
    assert attempt.diagnosis
    earlier = reversed(run.attempts[: attempt.number - 1])
    return next(
        (each for each in earlier if each.diagnosis and each.diagnosis.summary == attempt.diagnosis.summary), None
    )


def _about_memory(run: RunStatus, attempt: Attempt) -> str:
    attachment = attempt.outcome.observed.attachment
    is_cut = attempt.batch.parts > 1 or run.batch.parts > 1
    if is_cut and attempt.action is Action.SHRINK:
        return (
            f"The program's batches fit in {run.batch.parts} parts or more. To spare the next such job this restart, "
            "give it a smaller batch and more accumulation."
        )
    if attachment and not attachment.obstacle and (is_cut or attempt.batch.size is None):
        return "Even the smallest part does not fit. Look for one very long sample, or use a GPU with more memory."
    if attempt.batch.size is None:
        return "Set batch.size, and pass {batch_size} and {accumulation} to the command, so that the batch can shrink."
    if attempt.action is Action.STOP:
        if attempt.outcome.position is None:
            where = f"step {attempt.outcome.steps + 1} of the last attempt"
        else:
            where = f"step {attempt.outcome.position + 1}"
        lower = " lower batch.min," if attempt.batch.size > 1 else ""
        return (
            f"At batch {attempt.batch.size}, {where} still does not fit. Look for one very long sample there,"
            f"{lower} or use a GPU with more memory."
        )
    if attempt.action is Action.SHRINK and run.batch != attempt.batch:
        return f"Start the next such job with batch.size={run.batch.size} batch.accumulation={run.batch.accumulation}."
    return "" if attempt.action is Action.SHRINK else Cause.OUT_OF_MEMORY.traits.advice  # that shrink was taken back
