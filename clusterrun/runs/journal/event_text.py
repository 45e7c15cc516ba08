"""The journal's events in words, for the job's log and for the terminal."""

from __future__ import annotations

from clusterrun.probe.durations import format_duration
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Complete, Stop
from clusterrun.records.events import Event
from clusterrun.rules.node_checks import describe_faults, evidence_of
from clusterrun.runs.journal.status_text import state_sentence


def describe(event: Event) -> str | None:
    """None for an event that is only bookkeeping."""
    match event:
        case events.Submitted() if event.own_job_workdir:
            return f"Running inside SLURM job {event.job_id}."
        case events.WaitsFor():
            return f"Waiting for {event.id} to complete."
        case events.WaitOver():
            return f"{event.id} has completed."
        case events.NodesAvoided():
            return event.text
        case events.NodesChecked():
            return _checked(event)
        case events.PhaseStarted():
            return f"`{event.name}` starts on {event.node}."
        case events.PhaseEnded(failure=""):
            return f"`{event.name}` completed in {format_duration(event.seconds)}."
        case events.PhaseEnded():
            return f"`{event.name}` did not complete: {event.failure}."
        case events.Submitted() if event.job_id.isdigit():
            return f"Submitted as SLURM job {event.job_id}."
        case events.Requeued():
            return "The job is back in the queue."
        case events.AttemptStarted():
            return _started(event)
        case events.Diagnosed(diagnosis=diagnosis):
            kind = "Hang" if diagnosis.hung else "Stopped"
            certainty = "" if diagnosis.confirmed else ", suspected"
            return f"{kind}: {diagnosis.summary} ({diagnosis.cause}{certainty})."
        case events.Diverged(diagnosis=diagnosis):
            return " ".join([f"Diverged, and not stopped: {diagnosis.summary}.", *diagnosis.evidence])
        case events.Recovered():
            return "The job is making progress again."
        case events.Rescue() | events.Note() | events.CodeChanged() | events.JobChanged() | events.NotifierFailed():
            return event.text
        case events.StartJudged() | events.ShrinkJudged():
            return event.text or None
        case events.AttemptEnded():
            return _ended(event)
        case events.CancelRequested():
            return "Cancelling."
        case events.Resumed():
            changes = f", with {' '.join(event.overrides)}" if event.overrides else ""
            warning = " The effective batch changes." if event.effective_batch_changed else ""
            return f"Resumed by hand{changes}.{warning}"
        case events.ResumeRefused():
            return f"The run stays as it was. {event.reason}"
        case events.Finished():
            return state_sentence("The run", event.state, event.reason)
    return None


def _checked(event: events.NodesChecked) -> str | None:
    """None where all is well, and where the run's end tells of it."""
    if not event.faults or event.stop_reason:
        return None
    consequence = "The run asks for other nodes." if event.exclude else "The run goes on, as recovery.via is none."
    return "\n".join([f"{describe_faults(event.faults)}. {consequence}", *evidence_of(event.faults)])


def _started(event: events.AttemptStarted) -> str:
    nodes = list(dict.fromkeys(event.nodes))
    where = ", ".join(nodes) if len(nodes) <= 3 else f"{len(nodes)} nodes"
    text = f"Attempt {event.number} starts on {where}"
    if event.batch.size:
        text += f": batch {event.batch.size}, accumulation {event.batch.accumulation}"
    if event.batch.parts > 1:
        text += f"{',' if event.batch.size else ':'} each batch in {event.batch.parts} parts"
    return f"{text}."


def _ended(event: events.AttemptEnded) -> str:
    match event.decision, event.diagnosis:
        case Complete(), _:
            return f"Attempt {event.number} completed."
        case _, Diagnosis(cause=Cause.CANCELLED):
            return "The run was cancelled."
        case Stop(reason=reason), _:
            return f"The run stops: {reason}."
    route = "; through the queue" if event.decision.through_the_queue else ""
    return f"Recovery: {event.decision.reason}{route}."
