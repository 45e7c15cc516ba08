"""After a time limit, keeps a program that has started over from destroying the checkpoint that it ignored.

Once the program trains, its first save waits until the supervisor has judged its start. Before the first step there is
nothing to judge yet. A checkpoint that is about to be lost so early is copied, and the supervisor puts it back if the
program turns out to have started over.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time

from ..divergence.kept_checkpoints import KeptCheckpoints
from ..state import ProbeState

# Set where saves are to be held: the folder for the copies, each of which lies there under its whole path.
HOLD_VARIABLE = "CLUSTERRUN_CHECKPOINT_HOLD"
LAST_CHECKPOINT_VARIABLE = "CLUSTERRUN_CHECKPOINT_LAST"  # the run's newest, where that is known
PARTIAL_SUFFIX = ".partial"

_LONGEST_HOLD_SECONDS = 60


class HeldSaves:
    def __init__(self, state: ProbeState) -> None:
        self._state = state
        self._folder = os.environ.get(HOLD_VARIABLE, "")
        self._loaded: set[str] = set()
        last = os.environ.get(LAST_CHECKPOINT_VARIABLE)
        if self._folder and last:
            # Many programs open their checkpoint for writing, or clear its folder, before they call torch.save.
            KeptCheckpoints(before_loss=lambda: self.before_writing(last)).add(last)

    def loaded(self, path: str) -> None:
        """What the program has loaded it has not ignored, so that needs no copy."""
        if self._folder and not self._state.slot.progress:
            self._loaded.add(os.path.realpath(path))

    def before_writing(self, path: str) -> None:
        """`path` is the file or folder that will be written over, or empty if there is none."""
        if not self._folder:
            return
        if self._state.is_open and self._state.slot.progress:
            self._wait_for_the_verdict()
        elif path:
            with contextlib.suppress(OSError):  # a full disk must not fail the program's save
                self._copy(os.path.realpath(path))

    def _wait_for_the_verdict(self) -> None:
        slot = self._state.slot
        give_up = time.monotonic() + _LONGEST_HOLD_SECONDS
        while not slot.saves_allowed and time.monotonic() < give_up:
            slot.save_held = 1
            time.sleep(0.02)
        self._folder = ""

    def _copy(self, path: str) -> None:
        if any(loaded == path or loaded.startswith(path + os.sep) for loaded in self._loaded):
            return
        inside = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
        for file in inside or [path]:
            copy = self._folder + file
            if os.path.exists(copy) or not os.path.getsize(file):
                continue  # the first copy is the true one
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            partial = f"{copy}.{os.getpid()}{PARTIAL_SUFFIX}"
            shutil.copy2(file, partial)
            os.replace(partial, copy)
