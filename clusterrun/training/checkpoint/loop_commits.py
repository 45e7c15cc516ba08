"""The committed step of a `Loop`, and its periodic saves, which all ranks agree on."""

from __future__ import annotations

from typing import Any

import torch

from clusterrun.probe import program
from clusterrun.probe.notes import tell
from clusterrun.probe.peers.collectives import on_any_rank
from clusterrun.probe.rescue.committed_step import CommittedStep
from clusterrun.training.checkpoint.finite_state import FiniteState
from clusterrun.training.checkpoint.folder import CheckpointFolder
from clusterrun.training.checkpoint.tracked_state import Snapshot, TrackedState


class LoopCommits(CommittedStep[Snapshot]):
    def __init__(
        self, state: TrackedState, checkpoints: CheckpointFolder | None, device: torch.device, step: int
    ) -> None:
        super().__init__(device, step)
        self._state = state
        self._checkpoints = checkpoints
        self.finite_state = FiniteState(state)
        self._told_of_divergence = False
        self._progress: dict[str, Any] = {}
        self._saved_step = self._gathered_step = step

    @property
    def saves(self) -> bool:
        """Whether there are checkpoints. With nothing tracked there are none: a fresh model would resume part-way."""
        return self._checkpoints is not None and bool(self._state.objects)

    @property
    def has_unsaved_steps(self) -> bool:
        return self.saves and self.step > self._saved_step

    def commit(self, step: int, progress: dict[str, Any]) -> None:
        def take_snapshot() -> Snapshot | None:
            self._progress = progress
            return self._state.snapshot() if self.saves and not self._obstacle else None

        self._commit(step, take_snapshot)

    def save(self, *, writes: bool, is_last: bool = False) -> None:
        """Save at a step boundary that all ranks have agreed on. All call this, and one of them `writes`.

        After the last step the program may yet roll non-finite weights back, so those are left to the probe.
        """
        # Only the writer knows at once that its step is saved. The others must not begin a second gather without it.
        if not self.has_unsaved_steps or self._gathered_step == self.step:
            return
        gathered = self._gather() if self._state.sharded_names else None
        a_shard_diverged = gathered is not None and on_any_rank(self._has_diverged())
        with self._lock:
            snapshot = gathered or self._snapshot
            if not writes or snapshot is None:
                return
            if not (a_shard_diverged or self._has_diverged()):
                self._write(snapshot)
            elif not (is_last and program.supervised() and self._state.optimizers):
                self._set_aside(snapshot)

    def _gather(self) -> Snapshot:
        """Collect sharded state from all ranks.

        The lock must not be held: on a rank whose shard has no state, torch steps the optimizer, to no effect, and that
        calls `begin_change`.
        """
        changing = self.changing
        with program.phase("gathering a checkpoint"):
            gathered = self._state.snapshot()
        self._reader.mark()
        self.changing = changing
        self._gathered_step = self.step
        return gathered

    def saved_elsewhere(self) -> None:
        self._saved_step = self.step

    @property
    def _obstacle(self) -> str:
        return "the state is sharded, so no rank holds all of it" if self._state.sharded_names else ""

    def _weights_have_diverged(self) -> bool:
        return self.finite_state.has_diverged()

    def _set_aside(self, snapshot: Snapshot) -> None:
        """Write non-finite weights where no resume finds them, unless the job is one that stops for them."""
        assert self._checkpoints is not None
        program.saves_diverged_weights()
        if not self._told_of_divergence and not program.supervised():
            self._told_of_divergence = True
            newest = next((path.name for _, path in self._checkpoints.saved()), "the start")
            tell(f"The weights of step {self.step} are not finite. A resume will go on from {newest}.")
        with program.phase("saving"):
            self._write_to(self._checkpoints.for_diverged_weights(), snapshot)

    def _write(self, snapshot: Snapshot) -> None:
        assert self._checkpoints is not None
        with program.saving(self.step):
            self._write_to(self._checkpoints, snapshot)
        self._saved_step = self.step

    def _write_to(self, folder: CheckpointFolder, snapshot: Snapshot) -> None:
        self._confirm(snapshot)
        with self._reader.reading():
            contents = {"state": snapshot.contents(), "progress": self._progress}
            folder.save(self.step, contents, lambda: self._confirm(snapshot))
