"""`explain`: a run's story on one screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from clusterrun.cli import formatting, output
from clusterrun.cli.views import summary
from clusterrun.cli.views.advice import next_steps
from clusterrun.cli.views.stack_groups import group_by_stack, marked_frames
from clusterrun.cli.views.time_use import time_use
from clusterrun.probe.durations import format_duration
from clusterrun.records import events
from clusterrun.records.attempt import Attempt
from clusterrun.records.decisions import Action
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.phase import PhaseName
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.hangs import diagnose_hang
from clusterrun.rules.diagnosis.tracebacks import shorten
from clusterrun.rules.memory_growth import describe_growth
from clusterrun.rules.ranks import name_ranks
from clusterrun.runs.journal.event_text import describe
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import cautions, probe_is_blind, state_sentence
from clusterrun.runs.layout import AttemptDir, RunDir
from clusterrun.runs.live.last_seen import current_ranks, judged_heartbeats
from clusterrun.runs.live.progress import Progress

_IN_FULL = 2  # the latest troubled attempts; the others get a line or two
_MOST_ATTEMPTS = 10
_MOST_GROUPS = 4
_OWN_FRAMES = 3
_TRACEBACK_LINES = 12
_STALLED_SECONDS = 2


def explain(run: RunStatus) -> str:
    troubled = [attempt for attempt in run.attempts if summary.troubled(attempt)]
    blocks = [_headline(run), *_failed_checks(run), *map(output.wrap, summary.phases(run, PhaseName.BEFORE))]
    if hidden := run.attempts[:-_MOST_ATTEMPTS]:
        blocks.append(f"{formatting.count(len(hidden), 'earlier attempt')}: see `clusterrun report {run.id}`.")
    for attempt in run.attempts[-_MOST_ATTEMPTS:]:
        blocks.append("\n".join(_attempt(run, attempt, in_full=attempt in troubled[-_IN_FULL:])))
    blocks += map(output.wrap, summary.phases(run, PhaseName.AFTER))
    if timing := "\n".join(_time_use(run)):
        blocks.append(timing)
    if steps := next_steps(run):
        blocks.append(_next(steps))
    return "\n\n".join(blocks)


def _next(steps: Sequence[str]) -> str:
    """A command stays on one line, to be copied."""
    lines = [f"        {text}" if text.startswith("clusterrun ") else output.wrap(text, " " * 6) for text in steps]
    return "Next: " + "\n".join(lines).lstrip()


def _headline(run: RunStatus) -> str:
    text = state_sentence(run.id, run.state, run.reason)
    mishaps = dict.fromkeys(event.text for event in run.history if isinstance(event, events.NotifierFailed))
    return output.wrap("\n".join([text, *cautions(run), *mishaps]))


def _failed_checks(run: RunStatus) -> Iterator[str]:
    """The latest that the run went on from. One that ended it is in the headline."""
    failed = [event for event in run.history if isinstance(event, events.NodesChecked) and describe(event)]
    for event in failed[-_IN_FULL:]:
        what, *evidence = (describe(event) or "").split("\n")
        yield "\n".join([output.wrap(what), *(output.wrap(line, "  ") for line in evidence)])


def _time_use(run: RunStatus) -> Iterator[str]:
    use = time_use(run)
    if use.splits or use.slowdown:
        which = f", in attempt {use.attempt}" if use.splits and len(run.attempts) > 1 else ""
        yield f"Where the time goes{which}"
        yield from use.table("  ")
        yield from (output.wrap(text, "  ") for text in use.findings())


def _attempt(run: RunStatus, attempt: Attempt, *, in_full: bool) -> Iterator[str]:
    files = RunDir(run.run_dir).attempt(attempt.number)
    progress = None if attempt.ended_at else run.progress
    facts = [f"{formatting.count(run.steps_of(attempt), 'step')} in {format_duration(run.seconds_of(attempt))}"]
    facts += [f"batch {batch}"] if (batch := summary.batch_of(run, attempt)) else []
    facts += [f"from step {attempt.outcome.resumed_position}"] if attempt.outcome.resumed_position else []
    facts += [f"SLURM job {attempt.slurm_job_id}"] if attempt.slurm_job_id else []
    completed = attempt.ended_at and not attempt.diagnosis
    yield f"Attempt {attempt.number}: {'completed; ' if completed else ''}{', '.join(facts)}"
    if diagnosis := attempt.diagnosis:
        where = f" on {', '.join(diagnosis.culprit_nodes[:4])}" if diagnosis.culprit_nodes and not run.local else ""
        label = f"{diagnosis.cause}{where}, {'confirmed' if diagnosis.confirmed else 'suspected'}"
        yield _row("Hang" if diagnosis.hung else "What", f"{diagnosis.summary} ({label})")
        if in_full:
            yield from _evidence(attempt, files)
    elif progress:
        yield from _right_now(run, attempt, files, progress)
    if start := summary.start(attempt):
        yield _row("Start", start)
    if shrink := summary.shrink(run, attempt):
        yield _row("Batch", shrink)
    if attempt.decision and attempt.action:
        verb = "Stopped" if attempt.action is Action.STOP else "Recovery"
        text = f"{attempt.rescue} {verb}: {attempt.decision.reason}."
        if attempt.decision.routes and not run.local:
            text += " Through the queue." if attempt.decision.through_the_queue else " In the same allocation."
        yield _row("Done", text.strip())
    if in_full or attempt is run.attempts[-1]:
        yield from (_row("Note", note) for note in attempt.notes[:4])


def _evidence(attempt: Attempt, files: AttemptDir) -> Iterator[str]:
    diagnosis = attempt.diagnosis
    assert diagnosis is not None
    if lines := [line[:240] for line in diagnosis.evidence if line.split(": ", 1)[-1] not in diagnosis.summary]:
        yield _row("Evidence", "\n".join(lines))
    if diagnosis.warnings:
        yield _row("Warned", "\n".join(diagnosis.warnings))
    if diagnosis.traceback and attempt.action is Action.STOP:
        traceback = shorten(diagnosis.traceback, _TRACEBACK_LINES, mark=True)
        yield from (f"    {output.plain(line)}" for line in traceback.splitlines())
    if len(frames := marked_frames(diagnosis.stack, _OWN_FRAMES)) > 1:  # the summary has the first
        yield "  Ended at"
        yield from (f"{'':12}{output.plain(frame)}" for frame in frames)
    if growth := summary.unmentioned_growth(attempt):
        yield _row("Memory", "\n".join(map(describe_growth, growth)))
    if diagnosis.hung:
        yield from _stacks(judged_heartbeats(files), diagnosis.culprit_ranks)


def _right_now(run: RunStatus, attempt: Attempt, files: AttemptDir, progress: Progress) -> Iterator[str]:
    if probe_is_blind(run):
        return  # the headline says so
    if run.unseen:
        yield _row("Now", "Starting up. The probe can't see a program until it imports torch or clusterrun.")
        return
    if progress.stalled_seconds < _STALLED_SECONDS:
        yield _row("Now", "Making progress." if progress.steps else "Starting up.")
        return
    ranks = current_ranks(files)
    text = f"No step for {format_duration(progress.stalled_seconds)}"
    culprits: Sequence[int] = ()
    if progress.quiet_seconds < _STALLED_SECONDS or not ranks:
        text += ", but the program is visibly working."
    else:
        guess = diagnose_hang(Evidence(ranks), "")
        culprits = guess.culprit_ranks
        text += f". If this is a hang: {guess.summary} ({guess.cause})."
        if progress.deadline_seconds:
            left = format_duration(max(0, progress.deadline_seconds - progress.quiet_seconds))
            text += f" It counts as one in {left}, by {progress.deadline}."
    yield _row("Now", text)
    yield from _stacks(ranks, culprits)


def _stacks(ranks: Sequence[Heartbeat], culprits: Sequence[int]) -> Iterator[str]:
    groups = group_by_stack(ranks, culprits)
    for index, group in enumerate(groups[:_MOST_GROUPS]):
        yield _row("" if index else "Ranks", f"{name_ranks(group.ranks)}: {group.place}")
        yield from (f"{'':12}{output.plain(frame)}" for frame in marked_frames(group.stack, _OWN_FRAMES))
    if rest := groups[_MOST_GROUPS:]:
        yield _row("", f"{name_ranks(rank for group in rest for rank in group.ranks)}: in {len(rest)} other places")


def _row(label: str, text: str) -> str:
    return output.wrap(text, f"  {label:<10}")
