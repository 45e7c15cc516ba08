"""What to try next, for each way that a run can end or be troubled."""

from __future__ import annotations

from clusterrun.cli.views import summary
from clusterrun.records.attempt import Action, Attempt, Cause, State
from clusterrun.runs.journal.status import RunStatus

_BY_CAUSE = {
    Cause.HANG: "Read the stack above: that is where the program stood still. If it was healthy and only slow, raise "
    "the timeout named in the evidence.",
    Cause.DATA_STALL: "Look for a lock or a slow file in the data set; num_workers=0 shows where. If loading is just "
    "slow, raise watchdog.pause_timeout.",
    Cause.RANK_MISMATCH: "Give every rank the same number of batches (DistributedSampler, or DDP's join()), and let "
    "one rank decide for all when to save or stop.",
    Cause.HOST_MEMORY: "Raise resources.memory, or use fewer loader workers.",
    Cause.SHARED_MEMORY: "Use fewer loader workers or a smaller prefetch_factor, or ask for a larger /dev/shm.",
    Cause.NETWORK: "If it repeats, run with env.NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME with your admins.",
    Cause.HARDWARE: "Tell your admins about the node.",
    Cause.NODE_FAILURE: "Tell your admins about the node.",
    Cause.STORAGE: "Free some space, or check the path and your quota.",
    Cause.BAD_CHECKPOINT: "Move the damaged checkpoint aside. With `resume:` in the job file, clusterrun falls back "
    "to the one before it.",
    Cause.KILLED: "Find out what sent the signal; the kernel's OOM killer is the usual one.",
    Cause.TIME_LIMIT: "No allocation got further than the last. Have the program save and load checkpoints, or raise "
    "resources.time.",
    Cause.ERROR: "Mend the error.",
}


def next_steps(run: RunStatus) -> list[str]:
    """Sentences, each followed by its command where it has one."""
    if run.state is State.FAILED:
        attempt = summary.fatal_attempt(run)
    else:
        attempt = next(filter(summary.troubled, reversed(run.attempts)), None)
    steps = [advice] if attempt and (advice := advice_for(run, attempt)) else []
    if run.state not in (State.FAILED, State.CANCELLED):
        return steps
    if run.state is State.FAILED and (attempt is None or not attempt.outcome.steps):
        # So early, the fault is often in the job file.
        steps.append("`resume` does not read the job file again: submit that anew, or pass KEY.PATH=VALUE.")
    has_run = any(each.outcome.steps for each in run.attempts)
    lead = "To go on, from the program's last checkpoint if it has one:" if has_run else "To start it again:"
    return [*steps, lead, f"clusterrun resume {run.id}"]


def advice_for(run: RunStatus, attempt: Attempt) -> str:
    diagnosis = attempt.diagnosis
    if diagnosis is None:
        return ""
    if diagnosis.cause is Cause.OUT_OF_MEMORY:
        return _about_memory(run, attempt)
    if diagnosis.cause is Cause.TIME_LIMIT and attempt.outcome.further:
        return ""
    return diagnosis.advice or _BY_CAUSE.get(diagnosis.cause, "")


def _about_memory(run: RunStatus, attempt: Attempt) -> str:
    if attempt.batch.size is None:
        return "Set batch.size, and pass {batch_size} and {accumulation} to the command, so that the batch can shrink."
    if attempt.action is Action.STOP:
        step = (attempt.outcome.steps if attempt.outcome.position is None else attempt.outcome.position) + 1
        where = f"step {step}" + " of the last attempt" * (attempt.outcome.position is None)
        lower = " lower batch.min," if attempt.batch.size > 1 else ""
        return (
            f"At batch {attempt.batch.size}, {where} still does not fit. Look for one very long sample there,"
            f"{lower} or use a GPU with more memory."
        )
    if attempt.action is Action.SHRINK:
        return f"Start the next such job with batch.size={run.batch.size} batch.accumulation={run.batch.accumulation}."
    return "Lower batch.size."
