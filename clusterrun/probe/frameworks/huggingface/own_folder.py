"""The checkpoints that the job asks the Trainer for, among the Trainer's own."""

from __future__ import annotations

import shutil
from pathlib import Path

_MARK = "clusterrun-asked-for-this"  # in a checkpoint that the Trainer's own schedule would not have made


def mark_as_the_trainers(folder: Path) -> None:
    (folder / _MARK).unlink(missing_ok=True)


def mark_as_ours(folder: Path, displaced: list[str], best: str | None) -> None:
    """And remove the `displaced`, unless the Trainer has since made one its own, or found it the best."""
    (folder / _MARK).touch()
    for old in map(Path, displaced):
        if (old / _MARK).exists() and not (best and old.name == Path(best).name):
            shutil.rmtree(old, ignore_errors=True)
