"""What every view and notification says about a run, in the same words."""

from __future__ import annotations

from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus

LOADING_SECONDS = 60  # the probe loads with torch, which a healthy program may take this long to import
_SAYS_NOTHING_NEW = ("", "None", "cancelled", "the job was cancelled")


def state_sentence(subject: str, state: State, reason: str = "") -> str:
    """As in "asr-7k2q failed: its supervisor died."; a reason that only repeats the state is left out."""
    if state is State.CANCELLED:
        text = f"{subject} was cancelled"
    elif state.final:
        text = f"{subject} {state}"
    else:
        text = f"{subject} is {state}"
    if reason not in _SAYS_NOTHING_NEW:
        text += f": {reason}"
    return text.rstrip(".") + "."


def probe_is_blind(run: RunStatus) -> bool:
    """Whether a run is unseen for some other reason than that its program is still loading."""
    loading = run.progress and not run.progress.steps and run.progress.seconds < LOADING_SECONDS
    return run.unseen and (run.state is State.COMPLETED or not loading)


def cautions(run: RunStatus) -> list[str]:
    """What no view of a run may leave out."""
    found = []
    if run.effective_batch_changed:
        first = run.attempts[0].batch if run.attempts else run.batch
        how = f"from {first} to {run.batch}" if first != run.batch else f"and is now {run.batch}"
        found.append(f"The effective batch changed during the run, {how}.")
    if probe_is_blind(run) and run.state.final:
        found.append("The probe never saw the program, so a hang would have gone unnoticed.")
    elif probe_is_blind(run):
        found.append("The probe can't see the program, so it won't be stopped for lack of steps.")
    if diverged := next((attempt for attempt in reversed(run.attempts) if attempt.divergence), None):
        found.append(f"In attempt {diverged.number}, {diverged.divergence}.")
    if run.code_change:
        found.append(run.code_change)
    return found
