"""The Python interface, which the commands use too. A `run` is an id, its prefix, a SLURM job id or a directory."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from clusterrun.control import following
from clusterrun.control.lookup import read_status
from clusterrun.control.reconcile import current_statuses, each_current_status
from clusterrun.control.sweeps import combinations
from clusterrun.errors import BadInput
from clusterrun.notify.sender import tell_of_unattended_end
from clusterrun.records.state import State
from clusterrun.runs import registry
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import add_progress

if TYPE_CHECKING:
    from clusterrun.control.preparing import Submission

AnyPath = str | os.PathLike[str]
Run = AnyPath | RunStatus
Overrides = Sequence[str] | Mapping[str, str | int | float | bool | None]
Axes = Mapping[str, Sequence[object]]

_CANCELLED_AT_ONCE = 16


def submit(
    job_file: AnyPath,
    overrides: Overrides = (),
    *,
    local: bool = False,
    run_dir: AnyPath | None = None,
    after: Run | None = None,
) -> RunStatus:
    """Start a run, and return at once. Raises BadInput.

    `overrides` are ["batch.size=16"] or {"batch.size": 16}. With `after`, it waits until that run has completed.
    """
    (submission,) = behind(after, [prepare(job_file, overrides, local=local, run_dir=run_dir)])
    _warn_the_caller(submission.warnings)
    return start(submission)


def sweep(
    job_file: AnyPath,
    axes: Axes,
    overrides: Overrides = (),
    *,
    local: bool = False,
    run_dir: AnyPath | None = None,
    after: Run | None = None,
) -> list[RunStatus]:
    """Start one run for each combination of `axes`, such as {"vars.lr": ["1e-3", "3e-4"]}."""
    submissions = behind(after, prepare_sweep(job_file, axes, overrides, local=local, run_dir=run_dir))
    _warn_the_caller(text for submission in submissions for text in submission.warnings)
    return start_all(submissions)


def prepare(
    job_file: AnyPath, overrides: Overrides = (), *, local: bool = False, run_dir: AnyPath | None = None
) -> Submission:
    """Check a job and render its script, writing nothing. Raises BadInput."""
    # Imported here and below because pydantic and Jinja are slow to load, and `status` needs neither.
    from clusterrun.control import preparing
    from clusterrun.spec.plan import load_plan

    words = _words(overrides)
    plan = load_plan(Path(job_file), words, local=local)
    return preparing.avoiding_bad_nodes([preparing.prepare(plan, Path(run_dir) if run_dir else None, words)])[0]


def prepare_sweep(
    job_file: AnyPath, axes: Axes, overrides: Overrides = (), *, local: bool = False, run_dir: AnyPath | None = None
) -> list[Submission]:
    """Checks every combination, so that a mistake in the last starts none."""
    from clusterrun.control import preparing
    from clusterrun.spec.plan import load_plan

    words = _words(overrides)
    plans = {variant: load_plan(Path(job_file), [*words, *variant], local=local) for variant in combinations(axes)}
    return preparing.avoiding_bad_nodes(preparing.prepare_sweep(plans, Path(run_dir) if run_dir else None, words))


def behind(earlier: Run | None, submissions: Sequence[Submission]) -> list[Submission]:
    """The submissions, changed to wait until `earlier` has completed. Raises BadInput where it can't any more."""
    from clusterrun.control import preparing

    if earlier is None:
        return list(submissions)
    awaited = status(earlier)
    return [preparing.waiting_for(awaited, submission) for submission in submissions]


def start(submission: Submission) -> RunStatus:
    from clusterrun.control import starting

    starting.start(submission)
    return Journal(submission.run).status()


def start_all(submissions: Sequence[Submission]) -> list[RunStatus]:
    started: list[RunStatus] = []
    for submission in submissions:
        try:
            started.append(start(submission))
        except BadInput as error:
            if not started:
                raise
            raise BadInput(
                f"{error}\nThat was for {' '.join(submission.variant)}. The {len(started)} of {len(submissions)} runs "
                f"before it go on. To end them: clusterrun cancel {submission.sweep}"
            ) from error
    return started


def status(run: Run) -> RunStatus:
    return _filled_in(_unless_unreadable(current_statuses([_find(run)])[0]))


def statuses(runs: Sequence[Run] | AnyPath | None = None) -> list[RunStatus]:
    """Of a list of runs or of a sweep, with one call to SLURM at most. By default of all your runs, oldest first."""
    if isinstance(runs, str | os.PathLike):
        runs = recorded(runs)
    if runs is not None:
        return [_filled_in(each) for each in current_statuses(map(_find, runs))]
    return sorted(each_status(), key=lambda each: each.place_in_a_list)


def each_status() -> Iterator[RunStatus]:
    """Of all your runs, in no order. For a caller that can't hold thousands of journals in memory."""
    for each in each_current_status(registry.all_runs(lost_too=True).values()):
        if not each.deleted:
            yield _filled_in(each)


def recorded(name: AnyPath) -> list[RunStatus]:
    """The runs of a sweep, or the one run, that `name` stands for, as last recorded. It never asks SLURM."""
    if members := registry.find_sweep(name):
        return [add_progress(read_status(run)) for run in members]
    return [add_progress(_unless_unreadable(read_status(registry.find(name))))]


def follow(run: Run) -> Iterator[RunStatus]:
    """The run's status a few times a second, until it has ended."""
    return map(_filled_in, following.follow(_find_whole(run)))


def follow_all(runs: Sequence[Run]) -> Iterator[list[RunStatus]]:
    settled: dict[Path, RunStatus] = {}  # what has ended is not read again
    for current in following.follow_all([_find_whole(run) for run in runs]):
        fresh = [each if settled.get(each.run_dir) is each else _filled_in(each) for each in current]
        settled = {each.run_dir: each for each in fresh if each.state.final}
        yield fresh


def wait(run: Run, timeout: float | None = None) -> RunStatus:
    """The run's final status. Raises TimeoutError after `timeout` seconds, and leaves the run running."""
    began = time.monotonic()
    for current in follow(run):
        if timeout is not None and not current.state.final and time.monotonic() - began > timeout:
            raise TimeoutError(f"{current.id} is still {current.state} after {timeout:g} s")
    return current


def cancel(run: Run) -> RunStatus:
    """End a run for good, after a checkpoint where the program can take one."""
    from clusterrun.control import cancelling

    return _filled_in(cancelling.cancel(_find(run)))


def cancel_all(runs: Sequence[Run]) -> list[RunStatus]:
    # Unlike an executor's, this pool's threads don't hold Ctrl-C up until every checkpoint is written.
    from multiprocessing.pool import ThreadPool

    found = [read_status(_find(run)) for run in runs]
    # Those that wait go first, or they would start in the room that the others leave.
    for each in found:
        if each.state is State.PENDING:
            cancel(each)
    with ThreadPool(_CANCELLED_AT_ONCE) as pool:
        return pool.map(cancel, found, chunksize=1)


def resume(run: Run, overrides: Overrides = (), *, warn: Callable[[str], object] | None = None) -> RunStatus:
    """Start a run that failed or was cancelled again, from its checkpoints."""
    from clusterrun.control import resuming

    journal = Journal(_find_whole(run))
    current_statuses([journal.run])  # records an end that the journal lacks
    texts = resuming.resume(journal, _words(overrides))
    if warn is None:
        _warn_the_caller(texts)
    else:
        for text in texts:
            warn(text)
    return add_progress(journal.status())


def _warn_the_caller(texts: Iterable[str]) -> None:
    for text in dict.fromkeys(texts):
        warnings.warn(text, stacklevel=3)


def _find(run: Run) -> RunDir:
    return RunDir(run.run_dir, run.id) if isinstance(run, RunStatus) else registry.find(run)


def _find_whole(run: Run) -> RunDir:
    """For what can't be done without the run's folder."""
    found = _find(run)
    if not found.journal.exists():
        raise BadInput(f"{found.id} has lost its folder, {found.path}. Put that back, or cancel the run.")
    return found


def _unless_unreadable(run: RunStatus) -> RunStatus:
    """In a list such a run is only marked. Whoever asks for it alone is told why there is no answer."""
    if run.state is State.UNKNOWN and not run.folder_lost:
        raise BadInput(run.reason)
    return run


def _filled_in(run: RunStatus) -> RunStatus:
    tell_of_unattended_end(add_progress(run))
    return run


def _words(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={'null' if value is None else value}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)
