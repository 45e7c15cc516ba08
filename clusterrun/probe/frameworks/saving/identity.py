"""Which of the run's earlier fits a restarted program is at.

A program may train several times, in stages or folds, and after a restart it may skip those that are done or run them
all again. Resuming the wrong one would spoil an experiment in silence, so where there is any doubt the answer is none.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Sequence


@dataclass(frozen=True)
class Identity:
    kind: str  # the script, the framework, the model's class and its shapes: the same at every start
    folder: str  # of its checkpoints; it may be new at each start
    weights: str  # at the start; new each time in a program that sets no seed
    setup: str  # its seed, data and hyperparameters, as far as they show
    tuning: str  # of those, the fractions, such as the learning rate: what a sweep changes, and a restart does not


class Ending(NamedTuple):
    step: int
    metrics: dict[str, float]


@dataclass
class Fit:
    """What the run knows of one fit."""

    number: int
    identity: Identity
    attempt: int  # the latest that began it
    steps_before: int  # of the fits before it: steps are numbered through the whole run
    steps: int | None = None  # once it has finished
    ending: Sequence[Any] | None = None  # the `Ending` of the last time that it did
    batches: dict[str, Any] = field(default_factory=dict)  # for `batch_plan.py`
    losses: list[Any] = field(default_factory=list)  # for `cutting/losses.py`
    extras: list[str] = field(default_factory=list)  # what the job has had saved in the program's folder, oldest first


def earlier_fit(now: Identity, attempt: int, fits: Sequence[Fit], resumed_after: int = 0) -> Fit | None:
    """`resumed_after` is the last attempt before someone resumed the run, and perhaps changed its settings."""
    alike = [fit for fit in fits if fit.identity.kind == now.kind]
    if not alike:
        return None
    # The program never got past the first fit of this kind that it came to, so it has come to that one again,
    # unless it is a sweep that draws a new trial at each start.
    latest = max(fit.attempt for fit in alike)
    begun_last = [fit for fit in alike if fit.attempt == latest]
    if latest < attempt and len(begun_last) == 1 and begun_last[0].steps is None:
        is_the_same_trial = begun_last[0].identity.tuning == now.tuning or latest <= resumed_after
        if is_the_same_trial:
            return begun_last[0]

    same_setup = [fit for fit in alike if fit.identity.setup == now.setup]
    same_folder = [fit for fit in same_setup if fit.identity.folder == now.folder]
    same_weights = [fit for fit in same_setup if fit.identity.weights == now.weights]
    for found in same_folder, same_weights:
        if len(found) == 1:
            return found[0] if found[0].attempt < attempt else None
    # Folds that differ only in their data are told apart by it, once it is known to be the same at every start.
    return same_setup[0] if len(same_setup) == 1 < len(alike) and same_setup[0].attempt < attempt else None


def steps_before_a_new_fit(fits: Sequence[Fit]) -> int:
    return max((fit.steps_before + fit.steps for fit in fits if fit.steps is not None), default=0)
