"""A fit's folder among the run's checkpoints.

    fit-1/fit.json                        what tells this fit from the program's others
    fit-1/step-14.attempt-1.commit-15/    a checkpoint that one rank wrote alone, in the framework's format
    fit-1/step-20.attempt-2.commit-7-own/ only says where the program keeps one of its own

Each checkpoint's folder has an `entry.json`, with a fingerprint of every file. It gets its name only once it is whole.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ...restarts.checkpoint_files import fingerprint
from .identity import Fit, Identity

FORMAT = 1

_NAME = re.compile(r"step-(\d+)\.attempt-(\d+)\.commit-(\d+)(-own)?")
_MOST_OWN = 16
_STILL_SECONDS = 20  # a writer whose files have not grown for so long is taken for dead


class Entry(NamedTuple):
    """Entries sort from the oldest to the newest. Several commits may hold one step: before and after a validation."""

    attempt: int
    commit: int
    is_own: bool
    step: int

    @property
    def name(self) -> str:
        return f"step-{self.step}.attempt-{self.attempt}.commit-{self.commit}{'-own' * self.is_own}"


class Saved(NamedTuple):
    path: str  # what the framework is to load
    step: int


def read_fits(checkpoints: Path) -> list[Fit]:
    fits = []
    for path in checkpoints.glob("fit-*/fit.json"):
        fields = _read(path)
        fits.append(Fit(**{**fields, "identity": Identity(**fields["identity"])}))
    return sorted(fits, key=lambda fit: fit.number)


def claim_a_number(checkpoints: Path) -> int:
    checkpoints.mkdir(parents=True, exist_ok=True)
    number = 1
    while True:
        try:
            (checkpoints / f"fit-{number}").mkdir()
        except FileExistsError:
            number += 1
        else:
            return number


class FitFolder:
    def __init__(self, checkpoints: Path, number: int) -> None:
        self.path = checkpoints / f"fit-{number}"

    def record(self, fit: Fit) -> None:
        _write(self.path / "fit.json.partial", dataclasses.asdict(fit))
        os.replace(self.path / "fit.json.partial", self.path / "fit.json")

    def newest(self, say: Callable[[str], None]) -> Saved | None:
        """The newest checkpoint that is still as it was written. The program may have removed or replaced its own."""
        for entry in reversed(self._entries()):
            folder = self.path / entry.name
            with contextlib.suppress(OSError, ValueError):
                fields = _read(folder / "entry.json")
                path = folder / fields["path"]
                if all(fingerprint(str(path / name)) == then for name, then in fields["files"].items()):
                    return Saved(str(path), entry.step)
            if not entry.is_own:
                say(f"The checkpoint {folder} is damaged, so it is passed over.")
        return None

    def add_own(self, entry: Entry, path: Path) -> None:
        """Note a checkpoint that the framework has just written, wherever the program keeps them."""
        if not _files(path):
            raise FileNotFoundError(path)
        shutil.rmtree(self.path / entry.name, ignore_errors=True)
        partial = Path(tempfile.mkdtemp(".partial", f"{entry.name}.", self.path))
        _write(partial / "entry.json", {"path": os.path.abspath(path), "files": _fingerprints(path)})
        partial.rename(self.path / entry.name)
        self._remove([each for each in self._entries() if each.is_own][:-_MOST_OWN])

    def add(self, entry: Entry, write: Callable[[Path], Path], confirm: Callable[[], None], keep: int) -> None:
        """Have `write` put a checkpoint into a folder, and return its path. It counts once it is checked."""
        target = self.path / entry.name
        partial = self._claim(target)
        if partial is None:
            return
        try:
            path = write(partial)
            for file in _files(path):
                _check(file)
            confirm()
            _write(partial / "entry.json", {"path": str(path.relative_to(partial)), "files": _fingerprints(path)})
            if not target.exists():
                partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self.prune(keep)

    def prune(self, keep: int) -> None:
        self._remove([entry for entry in self._entries() if not entry.is_own][:-keep])

    def sweep(self) -> None:
        """Remove what an earlier attempt left half written."""
        for partial in self.path.glob("step-*.partial"):
            shutil.rmtree(partial, ignore_errors=True)

    def _claim(self, target: Path) -> Path | None:
        """A folder to write in. None if another rank has saved this commit: after an error, all of them try at once."""
        partial = target.with_name(f"{target.name}.partial")
        written = -1
        grew_at = time.monotonic()
        while not target.exists():
            with contextlib.suppress(FileExistsError):
                partial.mkdir()
                return partial
            with contextlib.suppress(OSError):
                now_written = sum(file.stat().st_size for file in _files(partial))
                if now_written != written:
                    written, grew_at = now_written, time.monotonic()
            if time.monotonic() - grew_at > _STILL_SECONDS:
                return Path(tempfile.mkdtemp(".partial", f"{target.name}.", self.path))
            time.sleep(0.05)
        return None

    def _entries(self) -> list[Entry]:
        found = filter(None, map(_NAME.fullmatch, os.listdir(self.path)))
        return sorted(Entry(int(name[2]), int(name[3]), bool(name[4]), int(name[1])) for name in found)

    def _remove(self, entries: list[Entry]) -> None:
        for entry in entries:
            shutil.rmtree(self.path / entry.name, ignore_errors=True)


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def _fingerprints(path: Path) -> dict[str, str]:
    return {str(file.relative_to(path)): fingerprint(str(file)) for file in _files(path)}


def _check(file: Path) -> None:
    """Raise unless the file is on the disk, and reads back as what it begins like."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        if opened.read(4) == b"PK\x03\x04":  # torch's format, which ends in its table of contents
            zipfile.ZipFile(opened).close()
    if file.suffix == ".json":
        json.loads(file.read_bytes())


def _write(path: Path, fields: dict[str, Any]) -> None:
    with path.open("w", encoding="utf-8") as file:
        json.dump({"format": FORMAT, **fields}, file)
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(path.read_bytes())
    if fields.pop("format") > FORMAT:
        raise RuntimeError(f"{path} was written by a later release of clusterrun")
    return fields
