"""Whether an attempt resumed, or began from nothing.

No file's name tells a checkpoint from pretrained weights. So each attempt is compared with the run's first: what that
one read too is no checkpoint of this run. A program is said to have started over only where that is known. If anything
suggests that it restored its weights in a way of its own, its start is unknown.
"""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from clusterrun.probe.measurements import START_STEPS
from clusterrun.records.attempt import Attempt
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Route
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import Observations, ReadFile, Start


def start_is_over(ranks: Sequence[Heartbeat]) -> bool:
    """Whether the program has trained for long enough that it will load no checkpoint now."""
    if not all(rank.steps or rank.backwards_begun for rank in ranks if rank.rank == 0):
        return False  # what rank 0 has read is not in yet
    return any(rank.steps >= START_STEPS or rank.checkpoints_saved or rank.save_held for rank in ranks)


def judge_start(seen: Observations, resumed_position: int | None, earlier: Sequence[Attempt]) -> Start:
    """`resumed_position` is the step from which Loop or an integration says that it goes on."""
    trained = [attempt for attempt in earlier if attempt.outcome.steps]
    if not trained:
        return _first_start(seen, resumed_position)
    first = trained[0].outcome.observed
    same_weights = _same_weights(seen, first)
    restored = _was_restored(seen, first)
    new_files = [file for file in _new_files(seen, earlier, trained[0]) if file.holds_weights or restored]
    has_checkpoint = any(attempt.outcome.observed.checkpoints_saved for attempt in trained)

    if resumed_position:
        # A validation that was still due may have saved the very weights again, before any step.
        any_weights = [file for file in seen.files_read if file.holds_weights]
        return Start(False, _name(new_files or _weights_read(seen) or any_weights))
    if seen.attachment and seen.attachment.later_fit:
        return Start()  # it may have skipped the fits that are done, or be running them again
    if new_files and not same_weights:
        if seen.first_step and first.first_step and not restored and seen.first_position == first.first_position:
            return Start(restored_unseen=True)  # another seed gives other weights too, if no key of the file matched
        # Of a run that an older release began, it isn't known what the first attempt read.
        return Start(False if first.ranks or first.first_position is not None else None, _name(new_files))
    if trained[0].start.foreign and not has_checkpoint and not restored:
        return Start(False, _name(_weights_read(seen)))  # it began where the first did, and has nothing newer
    if seen.first_position is not None and first.first_position is not None:
        if seen.first_position > first.first_position:
            return Start(False)
        return Start(restored_unseen=True) if restored else Start(True)
    if resumed_position == 0:
        return Start(True)
    if restored:
        return Start(restored_unseen=True)
    if any(attempt.outcome.observed.trains_several_times for attempt in trained):
        return Start()  # it may have skipped the stages that are done, and each begins like the first
    if same_weights or (has_checkpoint and seen.first_step and first.first_step):
        return Start(True)
    return Start()


def must_resume(earlier: Sequence[Attempt]) -> bool:
    """Whether a start from nothing can never finish: the last attempt to train used up a whole allocation."""
    for number in reversed(range(len(earlier))):
        if earlier[number].outcome.steps:
            before = earlier[number - 1].decision if number else None
            shared_its_allocation = before is not None and before.routes[:1] == (Route.RELAUNCH,)
            return earlier[number].cause is Cause.TIME_LIMIT and not shared_its_allocation
    return False


def _first_start(seen: Observations, resumed_position: int | None) -> Start:
    """Loading weights is no resume. Taking over an optimizer's state is, and so is saving over the file."""
    weights = _weights_read(seen)
    written_over = [file for file in weights if file.path == seen.last_checkpoint]
    optimizer_restored = seen.first_step is not None and seen.first_step.optimizer_restored
    if resumed_position or written_over or (weights and optimizer_restored):
        return Start(False, _name(written_over or weights), foreign=True)
    return Start()


def _weights_read(seen: Observations) -> list[ReadFile]:
    return [file for file in seen.files_read if file.holds_weights and file.fingerprint not in seen.files_made]


def _new_files(seen: Observations, earlier: Sequence[Attempt], first: Attempt) -> list[ReadFile]:
    """What the attempt read that did not yet exist, or was not used, when the run began to train."""
    old = set(seen.files_made)
    for attempt in earlier:
        old.update(attempt.outcome.observed.files_made)
        if attempt.number <= first.number:
            old.update(file.fingerprint for file in attempt.outcome.observed.files_read)
    return [file for file in seen.files_read if file.fingerprint not in old]


def _same_weights(seen: Observations, first: Observations) -> bool:
    now, then = seen.first_step, first.first_step
    return bool(now and then and (now.weights, now.writes) == (then.weights, then.writes))


def _was_restored(seen: Observations, first: Observations) -> bool:
    """Whether the weights got to the first step in another way than in the first attempt."""
    now, then = seen.first_step, first.first_step
    if not (now and then) or _same_weights(seen, first):
        return False
    read_now = {file.fingerprint for file in seen.files_read}
    skipped_pretrained = any(file.fingerprint not in read_now for file in _weights_read(first))
    # With the same seed, a start from nothing would have given the same weights.
    same_seed = now.seed == then.seed
    return (
        same_seed or skipped_pretrained or now.writes != then.writes or now.optimizer_restored > then.optimizer_restored
    )


def _name(files: Sequence[ReadFile]) -> str | None:
    """The last of the files; or its folder, where the checkpoint is several files side by side."""
    if not files:
        return None
    folder = posixpath.dirname(files[-1].path)
    together = {file.path for file in files if posixpath.dirname(file.path) == folder}
    return folder if len(together) > 1 else files[-1].path
