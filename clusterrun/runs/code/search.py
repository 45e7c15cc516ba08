"""Looks through a folder for code and configuration, without reading a corpus or earlier results to their end."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from clusterrun.rules import code_files

# A subfolder of the top is given up after this many entries in a row with no code or settings among them.
_MOST_BARREN_ENTRIES = 5000
_MOST_ENTRIES_AT_THE_TOP = 200_000
_GIT_SECONDS = 10


def search(top: Path, skip: Callable[[Path], bool], *, packages_only: bool = False) -> Iterator[Path]:
    """The nearest files first. Links to folders are followed, and each real folder is read once."""
    waiting = collections.deque([""])
    seen = set()
    barren: collections.Counter[str] = collections.Counter()
    while waiting:
        folder = waiting.popleft()
        branch = folder.partition("/")[0]
        if barren[branch] >= _MOST_BARREN_ENTRIES or (real := os.path.realpath(top / folder)) in seen:
            continue
        seen.add(real)
        files, folders = _entries(top / folder, _MOST_BARREN_ENTRIES if folder else _MOST_ENTRIES_AT_THE_TOP)
        if folder and code_files.is_other_tree({*files, *folders}):
            continue
        chosen = code_files.code_and_configuration(folder, files)
        yield from (top / folder / name for name in chosen)
        if any(not name.endswith(code_files.JSON) for name in chosen):
            barren[branch] = 0
        else:
            barren[branch] += 1 + len(files) + len(folders)
        for name in folders:
            child = f"{folder}/{name}".lstrip("/")
            is_package = os.access(top / child / "__init__.py", os.R_OK)
            if packages_only and not (is_package or code_files.is_config_folder(child)):
                continue
            if code_files.may_hold_code(child, is_package=is_package) and not skip(top / child):
                waiting.append(child)


def tracked_files(folder: Path) -> list[str]:
    return (git(folder, "ls-files", "-z") or "").split("\0")


def git(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None if it fails."""
    argv = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(argv, cwd=folder, capture_output=True, timeout=_GIT_SECONDS, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def _entries(folder: Path, most: int) -> tuple[list[str], list[str]]:
    """The names of its files, and of its folders."""
    files: list[str] = []
    folders: list[str] = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, most):
            with contextlib.suppress(OSError):  # a link that leads in a circle
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(files), sorted(folders)
