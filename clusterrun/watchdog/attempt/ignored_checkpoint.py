"""Finds the checkpoint that an attempt could start from, and puts it back if the attempt wrote over it."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from clusterrun.probe.restarts.held_saves import PARTIAL_SUFFIX
from clusterrun.records.attempt import Attempt
from clusterrun.runs.layout import AttemptDir


def last_saved(attempts: Sequence[Attempt]) -> PurePosixPath | None:
    """The latest checkpoint file that one of these was seen to save."""
    for attempt in reversed(attempts):
        observed = attempt.outcome.observed
        if observed.last_checkpoint:
            return PurePosixPath(_find_again(Path(observed.last_checkpoint), observed.last_checkpoint_inode))
    return None


def _find_again(saved: Path, inode: int) -> Path:
    """A program often writes under a temporary name, and then renames the file or its folder."""
    with contextlib.suppress(OSError):
        if saved.exists():
            return saved
        if saved.parent.exists():
            candidates = list(saved.parent.iterdir())
        else:
            candidates = [folder / saved.name for folder in saved.parent.parent.iterdir()]
        return next((each for each in candidates if each.exists() and each.stat().st_ino == inode), saved)
    return saved


def put_back(folder: AttemptDir) -> list[str]:
    """Move the copies that `probe/restarts/held_saves.py` made to where they came from. Returns a sentence on each."""
    sentences = []
    for copy in sorted(folder.held_checkpoints.rglob("*")):
        if not copy.is_file() or copy.suffix == PARTIAL_SUFFIX:
            continue
        original = "/" / copy.relative_to(folder.held_checkpoints)
        lost = f"The program replaced or removed {original} before its first step."
        try:
            original.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(copy, original)
        except OSError as error:
            sentences.append(f"{lost} It can't be put back ({error.strerror}), and its copy is {copy}.")
        else:
            sentences.append(f"{lost} It has been put back.")
    return sentences


def discard_copies(folder: AttemptDir) -> None:
    shutil.rmtree(folder.held_checkpoints, ignore_errors=True)
