"""From a journal's events to the run's status. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from clusterrun.records.attempt import Action, Attempt, Batch, Cause, Decision, Diagnosis, Outcome, Route, State
from clusterrun.runs.files import build
from clusterrun.runs.journal.status import Event, RunStatus


def fold(run_dir: Path, events: Iterable[Event]) -> RunStatus:
    run = RunStatus(run_dir)
    standing: list[Event] = []
    run.events = list(events)
    for event in run.events:
        if event["event"] == "resume_refused":  # the run is as it was before
            del standing[max(i for i, earlier in enumerate(standing) if earlier["event"] == "resumed") :]
        else:
            standing.append(event)
    for event in standing:
        _apply(run, event)
        run.ended_at = (run.ended_at or event["time"]) if run.state.final else None
    return run


def _apply(run: RunStatus, event: Event) -> None:
    match event["event"]:
        case "created":
            run.id, run.name, run.local, run.gpus = event["id"], event["name"], event["local"], event["gpus"]
            run.created_at, run.batch = event["time"], build(Batch, event["batch"])
            run.sweep, run.variant = event.get("sweep"), tuple(event.get("variant", ()))
            run.overrides, run.notifies = tuple(event.get("overrides", ())), event.get("notifies", False)
        case "submitting":
            run.submitting, run.cluster = True, event["cluster"]
        case "submitted":
            run.submitting, run.state = False, State.PENDING
            run.job_ids.append(event["job_id"])
        case "requeued":
            run.state = State.PENDING
        case "allocated":
            run.state, run.allocation = State.RUNNING, event
        case "attempt_started":
            nodes, checkpoint = tuple(event["nodes"]), event["checkpoint"]
            attempt = Attempt(event["number"], run.slurm_job_id, run.batch, nodes, event["time"], checkpoint, run.gpus)
            run.attempts.append(attempt)
        case "code_changed":
            run.code_change = event["text"]
        case "diagnosed":
            run.attempts[-1].diagnosis = _diagnosis(event["diagnosis"])
        case "recovered":
            run.attempts[-1].diagnosis = None
        case "rescue":
            run.attempts[-1].rescue = event["text"]
        case "note" if event.get("readmitted") in run.excluded_nodes:
            run.excluded_nodes.remove(event["readmitted"])
        case "note" if run.open_attempt:
            run.open_attempt.notes.append(event["text"])
        case "attempt_ended":
            _end_attempt(run, event)
        case "cancel_requested":
            run.cancel_requested = True
        case "finished":
            run.state, run.reason, run.submitting = State(event["state"]), event["reason"], False
        case "resumed":
            run.state, run.reason, run.cancel_requested = State.PENDING, "", False
            run.attempts_before_resume, run.allocation = len(run.attempts), None
            run.gpus, run.notifies = event["gpus"], event.get("notifies", False)
            run.overrides += tuple(event["overrides"])
            run.effective_batch_changed |= event["effective_batch_changed"]
            run.batch = build(Batch, event["batch"])


def _end_attempt(run: RunStatus, event: Event) -> None:
    """One event holds the finding, the decision and its effect, so that no kill can come between them."""
    attempt = run.attempts[-1]
    attempt.ended_at, attempt.outcome = event["time"], build(Outcome, event["outcome"])
    attempt.diagnosis = _diagnosis(event["diagnosis"]) if event["diagnosis"] else None
    attempt.decision = decision = _decision(event["decision"])
    if decision.batch:
        run.effective_batch_changed |= decision.batch.effective != run.batch.effective
        run.batch = decision.batch
    run.excluded_nodes += [node for node in decision.exclude if node not in run.excluded_nodes]
    if decision.skip_checkpoint:
        run.bad_checkpoints.append(decision.skip_checkpoint)
    if decision.action in (None, Action.STOP):
        ends = {None: State.COMPLETED, Cause.CANCELLED: State.CANCELLED}
        run.state, run.reason = ends.get(attempt.cause, State.FAILED), decision.reason


def _diagnosis(fields: Event) -> Diagnosis:
    return replace(build(Diagnosis, fields), cause=Cause(fields["cause"]))


def _decision(fields: Event) -> Decision:
    return replace(
        build(Decision, fields),
        action=fields["action"] and Action(fields["action"]),
        batch=fields["batch"] and build(Batch, fields["batch"]),
        routes=tuple(map(Route, fields["routes"])),
    )
