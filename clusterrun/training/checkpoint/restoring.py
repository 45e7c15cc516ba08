"""The checkpoint that an attempt starts from, until the tracked objects have taken their state from it."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from clusterrun.probe.failures.oom import is_oom
from clusterrun.probe.notes import tell
from clusterrun.training.checkpoint import folder as checkpoint_folder
from clusterrun.training.checkpoint.folder import CheckpointError, CheckpointFolder, NewestCheckpoint
from clusterrun.training.checkpoint.tracked_state import TrackedState
from clusterrun.training.ddp.group import Group


def open_checkpoints(folder: Path, keep: int, group: Group) -> tuple[CheckpointFolder, LoadedCheckpoint | None]:
    """Open the folder, and load its newest whole checkpoint, if there is one.

    Rank 0 chooses for all, because ranks that each looked at shared storage might see different files.
    """
    launch = group.decided_by_rank_0(lambda: secrets.token_hex(4))
    store = CheckpointFolder(folder.expanduser().absolute(), keep, launch)
    found: NewestCheckpoint | None = None

    def choose() -> str:
        nonlocal found
        found = store.open()
        for damage in found.skipped if found else ():
            tell(f"A damaged checkpoint was set aside, and an earlier one is used: {damage}.")
        return found.path.name if found else ""

    name = group.decided_by_rank_0(choose)
    if not name:
        return store, None
    path = store.folder / name
    return store, LoadedCheckpoint(path, found.contents if found else checkpoint_folder.load(path))


class LoadedCheckpoint:
    def __init__(self, path: Path, contents: checkpoint_folder.Contents) -> None:
        self.path = path
        self.step: int = contents["step"]
        self.progress: dict[str, Any] = contents["progress"]
        self._states: dict[str, Any] = contents["state"]

    def restore(self, state: TrackedState, names: Iterable[str]) -> None:
        # Optimizers are restored again each time, because making a scheduler resets its optimizer's learning rate.
        optimizers = [name for name, item in state.objects.items() if isinstance(item, Optimizer)]
        for name in dict.fromkeys([*names, *optimizers]):
            if name not in self._states:
                continue
            try:
                state.restore(name, self._states[name])
            except (RuntimeError, ValueError, KeyError) as error:
                if is_oom(error):
                    raise
                raise CheckpointError(
                    f"{name!r} does not fit its state in {self.path}, so no checkpoint can be loaded. Undo the change "
                    f"to the program, or start a new run. {' '.join(str(error).split())}"
                ) from error

    def mismatches(self, state: TrackedState) -> list[str]:
        """Notes on objects that are only in the program, or only in the checkpoint."""
        fresh = ", ".join(name for name in state.objects if name not in self._states)
        unclaimed = ", ".join(name for name in self._states if name not in state.objects)
        if unclaimed and (fresh or not state.objects):
            raise CheckpointError(
                f"{self.path} holds {unclaimed}, but the program tracks {fresh or 'nothing'} instead, so "
                "no checkpoint can be loaded. Pass the same names to loop.track as before."
            )
        if fresh:
            return [f"Not in the checkpoint, and so starting afresh: {fresh}."]
        return [f"In the checkpoint, but no longer tracked: {unclaimed}."] if unclaimed else []
