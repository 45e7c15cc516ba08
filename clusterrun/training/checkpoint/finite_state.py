"""Whether the tracked weights are fit for a checkpoint, and which samples the latest steps had."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from clusterrun.probe.divergence.finite_values import Baseline
from clusterrun.training.checkpoint.tracked_state import TrackedState

_REMEMBERED_STEPS = 1024


class FiniteState:
    """Loop checks for itself, because outside a run there is no probe to do it."""

    def __init__(self, state: TrackedState) -> None:
        self._state = state
        self._baseline = Baseline()

    def note_masks(self) -> None:
        """Before training: what is non-finite now is so on purpose."""
        self.has_diverged()

    def has_diverged(self) -> bool:
        """Of a sharded model, this sees only this rank's part."""
        once_each = {id(parameter): parameter for parameter in self._state.parameters()}
        return bool(self._baseline.spoiled(once_each.values()))


class RecentSamples:
    def __init__(self) -> None:
        self._steps = collections.deque[tuple[int, Sequence[Sequence[int]]]](maxlen=_REMEMBERED_STEPS)

    def add(self, step: int, micro_batches: Sequence[Sequence[int]]) -> None:
        self._steps.append((step, micro_batches))

    def of(self, step: int) -> list[int]:
        return [int(index) for indices in dict(self._steps).get(step, ()) for index in indices]
