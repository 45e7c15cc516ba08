"""Finds a fit's place among the run's checkpoints, and keeps its record there. Rank 0 does so for all."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any, Callable

from ...notes import tell
from ...settings import TrainingSettings
from ..ranks import Ranks
from .fit_folder import FitFolder, Saved, claim_a_number, read_fits
from .identity import Ending, Fit, Identity, earlier_fit, steps_before_a_new_fit


class KnownFit:
    def __init__(self, checkpoints: Path, fit: Fit, saved: Saved | None, ranks: Ranks) -> None:
        self.record = fit
        self.ending = Ending(*fit.ending) if fit.ending and saved else None
        self.saved = saved  # the checkpoint to go on from
        self.folder = FitFolder(checkpoints, fit.number)
        self._ranks = ranks

    @classmethod
    def find(cls, identify: Callable[[], Identity], settings: TrainingSettings, ranks: Ranks) -> KnownFit:
        """All ranks must call this. If rank 0 fails, all raise."""
        assert settings.checkpoint_dir is not None
        found: dict[str, Any] = {}
        if ranks.rank == 0:
            try:
                fit, saved = _look_up(identify(), settings.checkpoint_dir, settings.attempt, settings.resumed_after)
                found = {"fit": dataclasses.asdict(fit), "saved": saved}
            except Exception as error:
                found = {"error": f"{type(error).__name__}: {error}"}
        told = json.loads(ranks.gather(json.dumps(found))[0])
        if "error" in told:
            raise RuntimeError(told["error"])
        fit = Fit(**{**told["fit"], "identity": Identity(**told["fit"]["identity"])})
        return cls(settings.checkpoint_dir, fit, told["saved"] and Saved(*told["saved"]), ranks)

    def update(self, **changes: object) -> None:
        self.record = dataclasses.replace(self.record, **changes)  # type: ignore[arg-type]
        if self._ranks.rank == 0:
            with contextlib.suppress(OSError):  # a full disk is for the program's own saves to report
                self.folder.record(self.record)


def _look_up(identity: Identity, checkpoints: Path, attempt: int, resumed_after: int) -> tuple[Fit, Saved | None]:
    fits = read_fits(checkpoints)
    fit = earlier_fit(identity, attempt, fits, resumed_after)
    for other in fits:
        if other is not fit and other.steps is not None:
            FitFolder(checkpoints, other.number).prune(keep=1)
    if fit is None:
        if any(
            other.identity.kind == identity.kind and other.steps is None for other in fits if other.attempt < attempt
        ):
            tell(
                "This training can't be told for certain to be the one that was interrupted: the program trains "
                "several times, or its hyperparameters have changed. It is left to resume in its own way."
            )
        fit = Fit(claim_a_number(checkpoints), identity, attempt, steps_before_a_new_fit(fits))
    ending = fit.ending if fit.attempt > resumed_after else None  # a person may have asked for more epochs
    fit = dataclasses.replace(fit, identity=identity, attempt=attempt, steps=None, ending=ending)
    folder = FitFolder(checkpoints, fit.number)
    folder.sweep()
    folder.record(fit)
    return fit, folder.newest(tell)
