"""A folder of checkpoints, which a kill at any instant leaves usable.

Each checkpoint is one file, `step-N.pt`, which is written under another name and then renamed. It holds only plain
values and tensors, and no name of a class of ours. When several ranks try to save the same step, the one that creates
the partial file writes it, and the others wait.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from clusterrun.probe.failures.oom import is_oom

FORMAT = 1
_DIVERGED = "diverged"
_WRITER_SILENCE_SECONDS = 30.0
_WRITERS_AT_MOST = 3

Contents = dict[str, Any]


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, or none could be loaded."""


@dataclass(frozen=True)
class NewestCheckpoint:
    path: Path
    contents: Contents
    skipped: list[str]  # each newer file, and what is wrong with it


class CheckpointFolder:
    """Finds, writes and prunes the checkpoints in `folder`.

    `launch` names the partial files. It is the same on all ranks of one attempt, and differs from every other
    attempt's.
    """

    def __init__(self, folder: Path, keep: int, launch: str, prefix: str = "step") -> None:
        self.folder = folder
        self._keep = keep
        self._launch = launch
        self._prefix = prefix

    def for_diverged_weights(self) -> CheckpointFolder:
        """The same folder under other names, so that such weights push no checkpoint out and are never resumed."""
        return CheckpointFolder(self.folder, 1, self._launch, _DIVERGED)

    def saved(self) -> list[tuple[int, Path]]:
        """The step and the path of each checkpoint, newest first."""
        matches = (re.fullmatch(rf"{self._prefix}-(\d+)\.pt", path.name) for path in self.folder.iterdir())
        return sorted(((int(match[1]), self.folder / match[0]) for match in matches if match), reverse=True)

    def open(self) -> NewestCheckpoint | None:
        """Find the newest whole checkpoint, and tidy up after earlier attempts. For one rank to call."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for partial in [*self.folder.glob(".step-*.partial"), *self.folder.glob(f".{_DIVERGED}-*.partial")]:
            partial.unlink(missing_ok=True)
        damaged: dict[Path, str] = {}
        for _, path in self.saved():
            try:
                contents = _verified(path)
            except Exception as error:
                if _is_no_fault_of_the_file(error):
                    raise
                damaged[path] = f"{path.name} ({type(error).__name__}: {_first_line(error)})"
                continue
            if contents["format"] > FORMAT:
                raise CheckpointError(
                    f"{path} has format {contents['format']}, and this clusterrun reads up to {FORMAT}, so "
                    "no checkpoint can be loaded. Upgrade clusterrun."
                )
            # Rename the damaged files, or they would count as kept, and as steps that need no saving.
            for bad in damaged:
                bad.replace(bad.with_suffix(".damaged"))
            return NewestCheckpoint(path, contents, list(damaged.values()))
        if damaged:
            raise CheckpointError(
                f"In {self.folder}, no checkpoint can be loaded: {'; '.join(damaged.values())}. "
                "Restore one, or empty the folder to train from the start."
            )
        return None

    def save(self, step: int, contents: Contents, confirm: Callable[[], None] = lambda: None) -> None:
        """Return once this step or a later one is saved. Of the ranks that call at once, one writes; the rest wait.

        `confirm` runs after the writing, and raises if what was written must not count.
        """
        path = self.folder / f"{self._prefix}-{step:09d}.pt"
        try:
            for writer in range(_WRITERS_AT_MOST):
                # Creating this file is the election: no lock, process group or store has to work.
                partial = self.folder / f".{path.stem}.{self._launch}.{writer}.partial"
                if self._write_or_wait(step, partial, path, contents, confirm):
                    return
        except Exception as error:
            cause = _system_error_behind(error)
            if cause is None:
                raise
            raise CheckpointError(f"Cannot write {path}: {cause}. The earlier checkpoints are whole.") from error
        raise CheckpointError(f"Cannot write {path}: {_WRITERS_AT_MOST} ranks began to, and none finished.")

    def _write_or_wait(
        self, step: int, partial: Path, path: Path, contents: Contents, confirm: Callable[[], None]
    ) -> bool:
        """Write the checkpoint, or wait for the rank that does. Returns False if that rank has stopped writing."""
        size = -1
        grew_at = time.monotonic()
        pause = 0.01
        while not self._has(step):
            try:
                file = partial.open("xb")
            except FileExistsError:
                with contextlib.suppress(FileNotFoundError):
                    if (now := partial.stat().st_size) != size:
                        size = now
                        grew_at = time.monotonic()
                if time.monotonic() - grew_at > _WRITER_SILENCE_SECONDS:
                    return False
                time.sleep(pause)
                pause = min(2 * pause, 1.0)
                continue
            try:
                with file:
                    if self._has(step):  # the last writer finished between our look and our claim
                        break
                    _write(file, {"format": FORMAT, "step": step, **contents})
                confirm()
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
            _sync_folder(self.folder)
            for _, old in self.saved()[self._keep :]:
                old.unlink(missing_ok=True)
            return True
        partial.unlink(missing_ok=True)
        return True

    def _has(self, step: int) -> bool:
        return any(saved >= step for saved, _ in self.saved())


def load(path: Path) -> Contents:
    contents: Contents = torch.load(path, map_location="cpu", weights_only=True)
    return contents


def _verified(path: Path) -> Contents:
    # torch.save writes a checksum for each record, but torch.load does not look at them.
    with zipfile.ZipFile(path) as archive:
        record = archive.testzip()
    if record is not None:
        raise ValueError(f"wrong checksum in {record}")
    contents = load(path)
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), int):
        raise ValueError("not written by Loop")
    return contents


def _write(file: BinaryIO, contents: Contents) -> None:
    with _checksums_on():
        torch.save(contents, file)
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def _checksums_on() -> Iterator[None]:
    """Have torch write checksums, which a program may have turned off for its own files."""
    if getattr(torch.serialization, "get_crc32_options", lambda: True)():
        yield
        return
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(False)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems can't
            raise
    finally:
        os.close(descriptor)


def _is_no_fault_of_the_file(error: Exception) -> bool:
    """Whether loading failed for lack of memory or because of the storage, so that the file may well be good.

    EINVAL does not count: a damaged offset in the file causes it.
    """
    return is_oom(error) or (isinstance(error, OSError) and error.errno not in (None, errno.EINVAL))


def _system_error_behind(error: BaseException | None) -> OSError | None:
    """The system's error that made a write fail, if any. torch.save hides it behind an error of its own."""
    if isinstance(error, RuntimeError) and not isinstance(error, CheckpointError):
        error = error.__context__
    return error if isinstance(error, OSError) else None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
