"""The journal in words, for the job's log and for the terminal."""

from __future__ import annotations

from clusterrun.records.attempt import Batch, Route, State
from clusterrun.runs.files import build
from clusterrun.runs.journal.status import Event, RunStatus

LOADING_SECONDS = 60  # the probe loads with torch, which a healthy program may take this long to import


def describe(event: Event) -> str | None:
    """None for an event that is only bookkeeping."""
    match event["event"]:
        case "submitted" if event["job_id"].isdigit():
            return f"Submitted as SLURM job {event['job_id']}."
        case "requeued":
            return "The job is back in the queue."
        case "attempt_started":
            return _started(event)
        case "diagnosed":
            diagnosis = event["diagnosis"]
            kind = "Hang" if diagnosis["hung"] else "Stopped"
            certainty = "" if diagnosis["confirmed"] else ", suspected"
            return f"{kind}: {diagnosis['summary']} ({diagnosis['cause']}{certainty})."
        case "recovered":
            return "The job is making progress again."
        case "rescue" | "note" | "code_changed" | "notifier_failed":
            return str(event["text"])
        case "attempt_ended":
            return _ended(event)
        case "cancel_requested":
            return "Cancelling."
        case "resumed":
            changes = f", with {' '.join(event['overrides'])}" if event["overrides"] else ""
            warning = " The effective batch changes." if event["effective_batch_changed"] else ""
            return f"Resumed by hand{changes}.{warning}"
        case "resume_refused":
            return f"The run stays as it was. {event['reason']}"
        case "finished":
            return outcome("The run", State(event["state"]), event["reason"])
    return None


def outcome(subject: str, state: State, reason: str = "") -> str:
    """As in "asr-7k2q failed: its supervisor died."; a reason that only repeats the state is left out."""
    verb = "was " if state is State.CANCELLED else "" if state.final else "is "
    why = "" if reason in ("", "None", "cancelled", "the job was cancelled") else f": {reason}"
    return f"{subject} {verb}{state}{why}".rstrip(".") + "."


def probe_is_blind(run: RunStatus) -> bool:
    """Whether a run is unseen for some other reason than that its program is still loading."""
    loading = run.progress and not run.progress.steps and run.progress.seconds < LOADING_SECONDS
    return run.unseen and (run.state is State.COMPLETED or not loading)


def cautions(run: RunStatus) -> list[str]:
    """What every view of a run must say."""
    found = []
    if run.effective_batch_changed:
        first = run.attempts[0].batch if run.attempts else run.batch
        how = f"from {first} to {run.batch}" if first != run.batch else f"and is now {run.batch}"
        found.append(f"The effective batch changed during the run, {how}.")
    if probe_is_blind(run) and run.state.final:
        found.append("The probe never saw the program, so a hang would have gone unnoticed.")
    elif probe_is_blind(run):
        found.append("The probe can't see the program, so it won't be stopped for lack of steps.")
    return [*found, run.code_change] if run.code_change else found


def _started(event: Event) -> str:
    batch, nodes = build(Batch, event["batch"]), list(dict.fromkeys(event["nodes"]))
    where = ", ".join(nodes) if len(nodes) <= 3 else f"{len(nodes)} nodes"
    text = f"Attempt {event['number']} starts on {where}"
    if batch.size:
        text += f": batch {batch.size}, accumulation {batch.accumulation}"
    return f"{text}."


def _ended(event: Event) -> str:
    decision, diagnosis = event["decision"], event["diagnosis"]
    reason = decision["reason"]
    if decision["action"] is None:
        return f"Attempt {event['number']} completed."
    if diagnosis["cause"] == "cancelled":
        return "The run was cancelled."
    if decision["action"] == "stop":
        return f"The run stops: {reason}."
    queued = decision["routes"] and decision["routes"][0] != Route.RELAUNCH
    return f"Recovery: {reason}{'; through the queue' if queued else ''}."
