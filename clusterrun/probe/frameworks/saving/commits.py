"""The committed step of a framework's fit, which any one rank can write into the run's checkpoints."""

from __future__ import annotations

import contextlib
import functools
import threading
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist

from ... import program
from ...divergence.finite_values import Baseline
from ...rescue.committed_step import CommittedStep, NotRescuable
from ...settings import TrainingSettings
from ..patches import Patches
from .fit_folder import Entry, FitFolder
from .snapshot import Commit, Weights

_COLLECTIVES = (
    *("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "reduce", "gather", "gather_object"),
    *("broadcast", "broadcast_object_list", "scatter", "scatter_object_list"),
)


class FitCommits(CommittedStep[Commit]):
    """Its steps are numbered through the whole run, and those in the fit's folder from the fit's beginning."""

    def __init__(
        self, folder: FitFolder, settings: TrainingSettings, weights: Weights, step: int, steps_before: int
    ) -> None:
        device = next((each.device for each in weights.parameters if each.is_cuda), torch.device("cpu"))
        super().__init__(device, steps_before + step)
        self.weights = weights
        self.obstacle = ""
        self._folder = folder
        self._settings = settings
        self._steps_before = steps_before
        self._commits = 0
        self._saved_commit = 0
        self._baseline = Baseline()
        self._baseline.spoiled(weights.parameters)  # what is non-finite now is so on purpose

    def commit(self, step: int, take_snapshot: Callable[[], Commit]) -> None:
        def counted() -> Commit | None:
            self._commits += 1
            return None if self.obstacle else take_snapshot()

        self._commit(self._steps_before + step, counted)

    def save_periodically(self) -> None:
        self._save_alone()

    def saved_by_the_program(self, step: int, path: Path | None) -> None:
        """That checkpoint is newer than any commit so far. One rank gives the `path`, and raises if it is not there."""
        if path is not None:
            self._folder.add_own(Entry(self._settings.attempt, self._commits, True, step), path)
        self._saved_commit = self._commits

    @property
    def has_committed(self) -> bool:
        return self._commits > 0

    @property
    def has_unsaved_steps(self) -> bool:
        return self._commits > self._saved_commit

    @property
    def _obstacle(self) -> str:
        return self.obstacle

    def _weights_have_diverged(self) -> bool:
        return bool(self._baseline.spoiled(self.weights.parameters))

    def _write(self, snapshot: Commit) -> None:
        entry = Entry(self._settings.attempt, self._commits, False, self.step - self._steps_before)
        with program.saving(self.step), self._reader.reading(), _without_the_other_ranks():
            self._confirm(snapshot)
            self._folder.add(entry, snapshot.write, functools.partial(self._confirm, snapshot), self._settings.keep)
        self._saved_commit = self._commits


@contextlib.contextmanager
def _without_the_other_ranks() -> Iterator[None]:
    """This thread is rank 0. It passes a barrier at once, and is refused any other collective: no peer would come."""
    writer = threading.get_ident()

    def get_rank(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return 0 if threading.get_ident() == writer else original(*args, **kwargs)

    def barrier(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == writer else original(*args, **kwargs)

    def collective(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == writer:
            raise NotRescuable(f"the program's way of saving needs the other ranks, for {original.__name__}")
        return original(*args, **kwargs)

    with Patches() as patches:
        if dist.is_available():
            patches.wrap(dist, "get_rank", get_rank)
            patches.wrap(dist, "barrier", barrier)
            for name in _COLLECTIVES:
                patches.wrap(dist, name, collective)
        yield
