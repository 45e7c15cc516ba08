"""What every view and notification says about a run, in the same words."""

from __future__ import annotations

from clusterrun.records.events import CheckpointFound
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus

LOADING_SECONDS = 60  # the probe loads with torch, which a healthy program may take this long to import
NO_CHECKPOINT = (
    "Half of the time limit has passed, and no checkpoint has been seen. Unless the program saves in a way of its own, "
    "it must finish in this allocation."
)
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
        seen = [each.shrink_text for each in run.attempts if each.shrink_effect and not each.shrink_effect.size_took]
        found.append(
            f"The effective batch changed during the run. {seen[-1]}"
            if seen
            else f"The effective batch changed during the run, {how}."
        )
    if started_over := [attempt for attempt in run.attempts if attempt.started_over]:
        others = len(started_over) - 1
        found.append(started_over[-1].start_text + (f"\n{others} earlier attempt(s) did so too." if others else ""))
    if run.caught_ooms:
        errors = "1 out-of-memory error" if run.caught_ooms == 1 else f"{run.caught_ooms} out-of-memory errors"
        skipped = f", skipping {run.lost_batches} of its training batches" if run.lost_batches else ""
        found.append(f"The program caught {errors} and went on{skipped}.")
    if run.live_progress and run.live_progress.no_checkpoint_in_sight:
        found.append(NO_CHECKPOINT)
    if probe_is_blind(run) and run.state.final:
        found.append("The probe never saw the program, so a hang would have gone unnoticed.")
    elif probe_is_blind(run):
        found.append("The probe can't see the program, so it won't be stopped for lack of steps.")
    if diverged := next((attempt for attempt in reversed(run.attempts) if attempt.divergence), None):
        found.append(f"In attempt {diverged.number}, {diverged.divergence}.")
    if run.code_change:
        found.append(run.code_change)
    if run.foreign_checkpoint:
        writers = {event.path: event.writer for event in run.history if isinstance(event, CheckpointFound)}
        writer = writers.get(run.foreign_checkpoint)
        whose = f"which {writer} wrote" if writer else "which it did not write"
        found.append(f"The run was told to start from {run.foreign_checkpoint}, {whose}.")
    return found
