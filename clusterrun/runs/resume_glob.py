"""Finds the checkpoints that a job's `resume.glob` matches."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from clusterrun.rules.checkpoint_names import is_temporary, number_of, oldest_first
from clusterrun.runs.layout import RunDir
from clusterrun.spec.job import Job
from clusterrun.spec.shell.placeholders import fill_text

_MOST_FILES_IN_A_CHECKPOINT = 5000


@dataclass(frozen=True)
class FoundCheckpoint:
    path: Path
    identity: str  # changes when the file is written again, which gives a damaged one another chance

    def placeholders(self) -> dict[str, str]:
        number = number_of(str(self.path))
        return {
            "checkpoint": str(self.path),
            "checkpoint_number": str(number),
            "checkpoint_number_next": str(number + 1),
        }


def pattern_of(job: Job, run: RunDir) -> str:
    """The job's `resume.glob` with its placeholders filled. Empty, and so matching nothing, if it has none."""
    if not job.resume:
        return ""
    texts = {"run_id": run.id} | job.vars | {"run_dir": str(run.path)}
    values = {name: glob.escape(value) for name, value in texts.items()}
    return os.path.expanduser(fill_text(job.resume.glob, values))  # noqa: PTH111


def usable_checkpoints(pattern: str, workdir: Path, damaged: Collection[str]) -> list[FoundCheckpoint]:
    """Oldest first, by the numbers in their names: a copy or a skewed clock makes nonsense of modification times."""
    names = glob.glob(pattern, root_dir=workdir, recursive=True)  # noqa: PTH207
    unescaped = pattern.replace("[[]", "[").replace("[*]", "*").replace("[?]", "?")
    found = []
    for name in oldest_first(name.rstrip("/") for name in names if not is_temporary(name, unescaped)):
        with contextlib.suppress(OSError):
            found.append(FoundCheckpoint(workdir / name, _identity(workdir / name)))
    return [checkpoint for checkpoint in found if checkpoint.identity not in damaged]


def files_in(checkpoint: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The files of a checkpoint that is a folder, at any depth."""
    paths = (Path(folder, name) for folder, _, names in os.walk(checkpoint) for name in names)
    for path in itertools.islice(paths, _MOST_FILES_IN_A_CHECKPOINT):
        with contextlib.suppress(OSError):
            yield path, path.stat()


def _identity(path: Path) -> str:
    """A folder's own size and time stay as they are when a file in it is written again."""
    statuses = [path.stat(), *(status for _, status in files_in(path))]
    size = sum(status.st_size for status in statuses)
    return f"{path} ({size} bytes, {max(status.st_mtime_ns for status in statuses):x})"
