"""The checkpoints that the job asks the Trainer for, among the Trainer's own."""

from __future__ import annotations

import shutil
from pathlib import Path

_MARK = "clusterrun-asked-for-this"  # in a checkpoint that the Trainer's own schedule would not have made


def mark_as_the_trainers(folder: Path) -> None:
    (folder / _MARK).unlink(missing_ok=True)


def mark_as_ours(folder: Path, keep: int, best: str | None) -> None:
    """And remove the oldest of ours."""
    (folder / _MARK).touch()
    ours = [mark.parent for mark in folder.parent.glob(f"checkpoint-*/{_MARK}")]
    for old in sorted(ours, key=lambda path: (len(path.name), path.name))[:-keep]:
        if not best or old.name != Path(best).name:
            shutil.rmtree(old, ignore_errors=True)
