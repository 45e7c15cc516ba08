"""A run in a few words, for every view. Pure."""

from __future__ import annotations

from clusterrun.cli import formatting
from clusterrun.control.reconcile import WAITING_FOR
from clusterrun.records.attempt import Attempt
from clusterrun.records.causes import FAULTS, Cause, Remedy
from clusterrun.records.decisions import Action
from clusterrun.records.events import Submitted
from clusterrun.records.observations import MemoryGrowth
from clusterrun.records.phase import Phase, PhaseName
from clusterrun.records.state import State
from clusterrun.rules.memory_growth import describe_growth
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import probe_is_blind, state_sentence

_STALL_SECONDS = 5
_STALL_STEPS = 5
_ACTIONS = {Action.SHRINK: "shrank", Action.RESTART: "restarted", Action.EXCLUDE_NODE: "left the node"}


def troubled(attempt: Attempt) -> bool:
    return attempt.cause in FAULTS


def fatal_attempt(run: RunStatus) -> Attempt | None:
    """The attempt that a run failed in. One that failed in `setup` has none, whatever attempts came before."""
    last = run.attempts[-1] if run.attempts else None
    return last if last and run.state is State.FAILED and last.ended_at == run.ended_at else None


def fatal_phase(run: RunStatus) -> Phase | None:
    """The start of `before` or `after` that a run failed in."""
    last = run.phases[-1] if run.phases else None
    if not (last and last.failure and run.state is State.FAILED):
        return None
    jobs_since = (event for event in run.history if isinstance(event, Submitted) and event.time > last.started_at)
    return None if any(jobs_since) else last


def phases(run: RunStatus, name: PhaseName) -> list[str]:
    """A line for each start of `before`, or of `after`."""
    return [f"{name.capitalize()}: {_what_became_of(each)}" for each in run.phases if each.name is name]


def _what_became_of(each: Phase) -> str:
    if each.ended_at is None:
        return f"running on {each.node}."
    took = "" if each.seconds is None else formatting.rough(each.seconds)
    if each.completed:
        return f"completed in {took}."
    return f"{each.failure}, after {took}." if took else f"{each.failure}."


def start(attempt: Attempt) -> str:
    """Where an attempt began, as far as that was seen."""
    if attempt.resumed_from:
        return f"Resumed from {attempt.resumed_from}"
    if attempt.started_over:
        return "Started over from nothing."
    given = f"It was given {attempt.checkpoint}." if attempt.checkpoint else ""
    if attempt.started_over is False:
        return f"Resumed, as its step numbers show. {given}".strip()
    if attempt.number > 1 and attempt.outcome.steps:
        return f"{given} Whether it resumed is not known.".strip()
    return given


def shrink(run: RunStatus, attempt: Attempt) -> str:
    """What the shrink before an attempt was seen to do."""
    follows_a_shrink = attempt.number > 1 and run.attempts[attempt.number - 2].action is Action.SHRINK
    if attempt.shrink_text or not (follows_a_shrink and attempt.outcome.steps):
        return attempt.shrink_text
    return "Whether the shrink reached the program was not seen."


def unmentioned_growth(attempt: Attempt) -> list[MemoryGrowth]:
    """Growth that may bear on the failure, unless the decision has told of it."""
    told = attempt.decision.reason if attempt.decision else ""
    may_matter = attempt.cause is Cause.KILLED or (attempt.cause and attempt.cause.traits.remedy is Remedy.SHRINK)
    return [each for each in attempt.outcome.growth if may_matter and describe_growth(each) not in told]


def what_happened(run: RunStatus) -> str:
    """The run's story in a sentence or two."""
    if fatal := fatal_attempt(run):
        after = f", after {formatting.count(fatal.outcome.steps, 'step')}" if fatal.outcome.steps else ""
        why = fatal.diagnosis.summary if fatal.diagnosis else run.reason
        return f"The run failed in attempt {fatal.number}{after}: {why.rstrip('.')}."
    text = state_sentence("The run", run.state, run.reason)
    failures = [attempt for attempt in run.attempts if troubled(attempt)]
    if not (failures and failures[-1].diagnosis):
        return text
    last = f"attempt {failures[-1].number}, {failures[-1].diagnosis.summary.rstrip('.')}."
    return (
        f"{text} In {last}" if len(failures) == 1 else f"{text} It met {len(failures)} faults. In the last, in {last}"
    )


def step(run: RunStatus) -> str:
    if run.step is None or (run.unseen and not run.step):
        return "-"
    total = run.progress and run.progress.total_position
    return f"{run.step}/{total}" if total else str(run.step)


def rate(run: RunStatus) -> str:
    return formatting.rate(run.live_progress.steps_per_second if run.live_progress else None)


def time_left(run: RunStatus) -> str:
    """To the last step or, marked with <, to the time limit."""
    if run.seconds_to_finish is not None:
        return formatting.rough(run.seconds_to_finish)
    limit = run.live_progress and run.live_progress.allocation_seconds_left
    return f"<{formatting.rough(limit)}" if limit else "-"


def batch(run: RunStatus) -> str:
    """For a table."""
    return (batch_of(run) or "-").replace(" x ", "x")


def batch_of(run: RunStatus, attempt: Attempt | None = None) -> str:
    """The job's size and accumulation. Where it names none, or batches are cut, those that were seen. May be empty."""
    given = (attempt or run).batch
    if given.size and given.parts == 1:
        return str(given)
    for each in [attempt] if attempt else reversed(run.attempts):
        size, passes = run.observed_batch_of(each)
        if size and each.batch == given:
            return f"{size} x {passes}" if passes else str(size)
    return str(given) if given.size or given.parts > 1 else ""


def flags(run: RunStatus) -> list[str]:
    """`status_text.cautions`, short enough for a table."""
    blind = "the probe never saw the program" if run.state.final else "the probe can't see the program"
    found = {
        "effective batch changed": run.effective_batch_changed,
        "started over": any(attempt.started_over for attempt in run.attempts),
        f"{formatting.count(run.caught_ooms, 'OOM')} caught": bool(run.caught_ooms),
        "no checkpoint in sight": bool(run.live_progress and run.live_progress.no_checkpoint_in_sight),
        blind: probe_is_blind(run),
        "weights diverged": any(attempt.divergence for attempt in run.attempts),
        "code changed": bool(run.code_change),
        "began from a checkpoint not its own": bool(run.foreign_checkpoint),
    }
    return [text for text, holds in found.items() if holds]


def stall(run: RunStatus) -> str | None:
    progress = run.live_progress
    if not progress or not progress.steps or run.unseen:
        return None
    if progress.stalled_seconds < max(_STALL_SECONDS, _STALL_STEPS * progress.seconds / progress.steps / 2):
        return None
    text = f"no step for {formatting.rough(progress.stalled_seconds)}"
    if progress.quiet_seconds < _STALL_SECONDS / 2:
        return f"{text}, but visibly working"
    if progress.deadline_seconds and progress.deadline_seconds > progress.quiet_seconds:
        return f"{text}; a hang in {formatting.rough(progress.deadline_seconds - progress.quiet_seconds)}"
    return text


def progress_line(run: RunStatus) -> str:
    progress = run.live_progress
    if not run.history or (run.reason and not run.life.is_supervised and run.state is State.RUNNING):
        return run.reason  # no supervisor has anything to tell
    if run.state is State.PENDING:
        return waiting(run)
    if run.open_phase:
        return f"in `{run.open_phase.name}`"
    if not progress:
        return "between attempts" if run.attempts and not run.open_attempt else "starting up"
    if not progress.steps:
        return f"no step yet, after {formatting.rough(progress.seconds)}"
    parts = [f"step {step(run)}", *([rate(run)] if progress.steps_per_second else [])]
    if run.seconds_to_finish is not None:
        parts.append(f"{formatting.rough(run.seconds_to_finish)} to go")
    if progress.allocation_seconds_left is not None:
        parts.append(f"time limit in {formatting.rough(progress.allocation_seconds_left)}")
    return ", ".join(filter(None, [*parts, *formatting.metrics(progress.metrics)[:4], stall(run)]))


def waiting(run: RunStatus) -> str:
    if run.reason.startswith(WAITING_FOR):
        return run.reason
    if run.local:
        return "starting up"
    return f"in the queue ({run.reason})" if run.reason not in ("", "None") else "in the queue"


def last_event(run: RunStatus, now: float) -> str:
    """What matters most now. A recovery outweighs the start that follows it."""
    if not run.history:
        return run.reason
    if run.state is State.PENDING:
        return waiting(run)
    if run.ended_at is not None:
        return f"{formatting.rough(now - run.ended_at)} ago: {_ending(run)}"
    if run.reason:
        return run.reason
    if run.open_phase:
        return f"in `{run.open_phase.name}`, for {formatting.rough(now - run.open_phase.started_at)}"
    if run.open_attempt and run.open_attempt.diagnosis:
        return run.open_attempt.diagnosis.summary
    if stalled := stall(run):
        return stalled
    for attempt in reversed(run.attempts):
        if attempt.ended_at and attempt.cause:
            return f"{formatting.rough(now - attempt.ended_at)} ago: {_recovery(attempt)}"
    since = run.attempts[-1].started_at if run.attempts else run.history[-1].time
    return f"{formatting.rough(now - since)} ago: started"


def _ending(run: RunStatus) -> str:
    if run.state is not State.FAILED:
        causes = [str(attempt.cause) for attempt in run.attempts[:-1] if attempt.cause]
        return f"{run.state}, after {', '.join(dict.fromkeys(causes))}" if causes else str(run.state)
    last = fatal_attempt(run)
    return last.diagnosis.summary if last and last.diagnosis else run.reason


def _recovery(attempt: Attempt) -> str:
    return f"{attempt.cause}; {_ACTIONS.get(attempt.action or Action.STOP, 'resumed by hand')}"
