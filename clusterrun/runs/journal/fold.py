"""From a journal's lines to the run's status. The state comes from `rules/lifecycle.py`; this adds the details."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from clusterrun.records import events
from clusterrun.records.attempt import Attempt
from clusterrun.records.decisions import Action, ExcludeNodes, Restart, Stop
from clusterrun.records.events import Event
from clusterrun.records.phase import Phase
from clusterrun.rules import lifecycle
from clusterrun.runs.journal.encoding import decode
from clusterrun.runs.journal.status import RunStatus


def fold(run_dir: Path, lines: Iterable[dict[str, Any]]) -> RunStatus:
    run = RunStatus(run_dir, events=list(lines))
    run.history = [decode(line) for line in run.events]
    for event in lifecycle.standing(run.history):
        run.life = lifecycle.advance(run.life, event)
        _apply(run, event)
        run.ended_at = (run.ended_at or event.time) if run.life.is_over else None
    run.state = run.life.public_state
    run.effective_batch_changed = any(run.batch_changes)
    return run


def _apply(run: RunStatus, event: Event) -> None:
    match event:
        case events.Created():
            _create(run, event)
        case events.Submitting():
            run.cluster = event.cluster
        case events.Submitted():
            run.job_ids.append(event.job_id)
            run.own_job_workdir = event.own_job_workdir
        case events.WaitsFor():
            run.waits_for = event
        case events.WaitOver():
            run.waits_for = None
        case events.Allocated():
            _cut_phase_short(run, event)
            run.node_check = None
        case events.NodesAvoided():
            run.excluded_nodes += event.nodes
        case events.NodesChecked():
            run.node_check = event
            nodes = dict.fromkeys([*run.excluded_nodes, *event.exclude])
            run.excluded_nodes = [node for node in nodes if node not in event.readmit]
        case events.PhaseStarted():
            _cut_phase_short(run, event)
            number = 1 + sum(phase.name is event.name for phase in run.phases)
            run.phases.append(Phase(event.name, number, event.node, event.time))
        case events.PhaseEnded():
            run.phases[-1].ended_at = event.time
            run.phases[-1].seconds = event.seconds
            run.phases[-1].failure = event.failure
        case events.AttemptStarted():
            run.attempts.append(
                Attempt(event.number, run.slurm_job_id, run.batch, event.nodes, event.time, event.checkpoint, run.gpus)
            )
        case events.CodeChanged():
            run.code_change = event.text
        case events.JobChanged():
            run.job_change = event.text
        case events.StartJudged():
            run.attempts[-1].start = event.start
            run.attempts[-1].start_text = event.text
        case events.ShrinkJudged():
            _judge_shrink(run, event)
        case events.Diagnosed():
            run.attempts[-1].diagnosis = event.diagnosis
        case events.Recovered():
            run.attempts[-1].diagnosis = None
        case events.Diverged():
            run.attempts[-1].divergence = event.diagnosis.summary
        case events.Rescue():
            run.attempts[-1].rescue = event.text
        case events.Note(readmitted=str(node)) if node in run.excluded_nodes:
            run.excluded_nodes.remove(node)
        case events.Note() if run.open_attempt:
            run.open_attempt.notes.append(event.text)
        case events.AttemptEnded():
            _end_attempt(run, event)
        case events.Finished():
            _cut_phase_short(run, event)
            run.reason = event.reason
        case events.Resumed():
            _resume(run, event)


def _create(run: RunStatus, event: events.Created) -> None:
    run.id = event.id
    run.name = event.name
    run.local = event.local
    run.gpus = event.gpus
    run.created_at = event.time
    run.batch = event.batch
    run.sweep = event.sweep
    run.variant = event.variant
    run.overrides = event.overrides
    run.notifies = event.notifies


def _cut_phase_short(run: RunStatus, event: Event) -> None:
    """Closes a phase whose supervisor did not live to journal its end. `event` shows that it is over."""
    if phase := run.open_phase:
        phase.ended_at = event.time
        phase.failure = "its end was not seen"


def _judge_shrink(run: RunStatus, event: events.ShrinkJudged) -> None:
    attempt = run.attempts[-1]
    attempt.shrink_effect = event.effect
    attempt.shrink_text = event.text
    attempt.batch = run.batch = event.batch
    # What was seen replaces what the shrink was expected to do. If this is a second look, the first still happened.
    if run.attempts[-2].action is Action.SHRINK:
        run.batch_changes.pop()
    run.batch_changes.append(event.effect.effective_changed)


def _end_attempt(run: RunStatus, event: events.AttemptEnded) -> None:
    attempt = run.attempts[-1]
    attempt.ended_at = event.time
    attempt.diagnosis = event.diagnosis
    attempt.outcome = event.outcome
    attempt.decision = event.decision
    if batch := event.decision.batch:
        run.batch_changes.append(batch.effective != run.batch.effective)
        run.batch = batch
    match event.decision:
        case ExcludeNodes(exclude=nodes):
            run.excluded_nodes += [node for node in nodes if node not in run.excluded_nodes]
        case Restart(skip_checkpoint=damaged) if damaged:
            run.bad_checkpoints.append(damaged)
        case Stop(reason=reason, readmit=nodes):
            run.reason = reason
            run.excluded_nodes = [node for node in run.excluded_nodes if node not in nodes]


def _resume(run: RunStatus, event: events.Resumed) -> None:
    run.reason = ""
    run.attempts_before_resume = len(run.attempts)
    run.gpus = event.gpus
    run.notifies = event.notifies
    run.overrides += event.overrides
    if event.effective_batch_changed:
        run.batch_changes.append(True)
    run.batch = event.batch
