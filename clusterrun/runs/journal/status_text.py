"""What every view and notification says about a run, in the same words."""

from __future__ import annotations

import shlex

from clusterrun.records.causes import ALLOCATION_ENDED
from clusterrun.records.events import AttemptEnded, CheckpointFound, Finished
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


def lost_its_allocation(run: RunStatus) -> bool:
    """Whether all that ended a failed run is that its time was up, or that SLURM took its nodes."""
    if run.state is not State.FAILED:
        return False
    ending = next(event for event in reversed(run.history) if isinstance(event, (AttemptEnded, Finished)))
    cause = ending.cause if isinstance(ending, Finished) else run.attempts[-1].cause
    return cause in ALLOCATION_ENDED


def how_to_go_on(run: RunStatus) -> str:
    """For a run of `clusterrun run` that has failed or was cancelled."""
    if lost_its_allocation(run):
        return "To go on, start the same `clusterrun run` in a new job."
    return f"To go on, start `clusterrun run` again with --run-dir {shlex.quote(str(run.run_dir))}"


def probe_is_blind(run: RunStatus) -> bool:
    """Whether a run is unseen for some other reason than that its program is still loading."""
    loading = run.progress and not run.progress.steps and run.progress.seconds < LOADING_SECONDS
    return run.unseen and (run.state is State.COMPLETED or not loading)


def cautions(run: RunStatus) -> list[str]:
    """What no view of a run may leave out."""
    found = [
        _about_the_effective_batch(run),
        _about_starting_over(run),
        _about_caught_ooms(run),
        NO_CHECKPOINT if run.live_progress and run.live_progress.no_checkpoint_in_sight else "",
        _about_the_probe(run),
        _about_divergence(run),
        run.code_change,
        run.job_change,
        _about_a_foreign_checkpoint(run),
        _about_avoided_nodes(run),
    ]
    return [text for text in found if text]


def _about_avoided_nodes(run: RunStatus) -> str:
    """Only while it waits for nodes, which may take longer for that."""
    if run.state is not State.PENDING or not run.excluded_nodes:
        return ""
    return f"It keeps away from {', '.join(run.excluded_nodes)}, found faulty by this run or a recent one."


def _about_the_effective_batch(run: RunStatus) -> str:
    if not run.effective_batch_changed:
        return ""
    for attempt in reversed(run.attempts):
        if attempt.shrink_effect and not attempt.shrink_effect.size_took:
            return f"The effective batch changed during the run. {attempt.shrink_text}"
    first = run.attempts[0].batch if run.attempts else run.batch
    how = f"from {first} to {run.batch}" if first != run.batch else f"and is now {run.batch}"
    return f"The effective batch changed during the run, {how}."


def _about_starting_over(run: RunStatus) -> str:
    attempts = [attempt for attempt in run.attempts if attempt.started_over]
    if len(attempts) > 1:
        return f"{len(attempts)} attempts have started over. {attempts[-1].start_text}"
    return attempts[0].start_text if attempts else ""


def _about_caught_ooms(run: RunStatus) -> str:
    if not run.caught_ooms:
        return ""
    errors = "1 out-of-memory error" if run.caught_ooms == 1 else f"{run.caught_ooms} out-of-memory errors"
    skipped = f", skipping {run.lost_batches} of its training batches" if run.lost_batches else ""
    return f"The program caught {errors} and went on{skipped}."


def _about_the_probe(run: RunStatus) -> str:
    if not probe_is_blind(run):
        return ""
    if run.state.final:
        return "The probe never saw the program, so a hang would have gone unnoticed."
    return "The probe can't see the program, so it won't be stopped for lack of steps."


def _about_divergence(run: RunStatus) -> str:
    diverged = next((attempt for attempt in reversed(run.attempts) if attempt.divergence), None)
    return f"In attempt {diverged.number}, {diverged.divergence}." if diverged else ""


def _about_a_foreign_checkpoint(run: RunStatus) -> str:
    if not run.foreign_checkpoint:
        return ""
    writers = {event.path: event.writer for event in run.history if isinstance(event, CheckpointFound)}
    writer = writers.get(run.foreign_checkpoint)
    whose = f"which {writer} wrote" if writer else "which it did not write"
    how = "was told to start" if run.attempts[0].checkpoint else "resumed"
    return f"The run {how} from {run.foreign_checkpoint}, {whose}."
