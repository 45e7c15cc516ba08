"""Find the checkpoint that a program must be told to resume from."""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FoundCheckpoint:
    path: Path
    identity: str  # changes when the file is written again, which gives a damaged one another chance

    def placeholders(self) -> dict[str, str]:
        numbers = re.findall(r"[0-9]+", self.path.stem) or re.findall(r"[0-9]+", str(self.path))
        number = int(numbers[-1]) if numbers else 0
        return {
            "checkpoint": str(self.path),
            "checkpoint_number": str(number),
            "checkpoint_number_next": str(number + 1),
        }


def usable_checkpoints(pattern: str, workdir: Path, damaged: Collection[str]) -> list[FoundCheckpoint]:
    """Oldest first, by the numbers in their names: a copy or a skewed clock makes nonsense of modification times."""
    found = []
    for name in sorted(glob.glob(pattern, root_dir=workdir, recursive=True), key=_natural):  # noqa: PTH207
        path = workdir / name
        with contextlib.suppress(OSError):
            status = path.stat()
            found.append(FoundCheckpoint(path, f"{path} ({status.st_size} bytes, {status.st_mtime_ns:x})"))
    return [checkpoint for checkpoint in found if checkpoint.identity not in damaged]


def _natural(name: str) -> list[int | str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", name))]
