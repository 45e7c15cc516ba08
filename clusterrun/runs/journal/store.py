"""The journal: everything that happened to a run, in order, written before it is acted on."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clusterrun.errors import BadInput
from clusterrun.runs.files import append_line, private, read_lines
from clusterrun.runs.journal.fold import fold
from clusterrun.runs.journal.status import Event, RunStatus
from clusterrun.runs.layout import RunDir

if TYPE_CHECKING:
    from filelock import BaseFileLock

LOCK_SECONDS = 600  # its holder may be waiting for a slow `sbatch`


class Busy(Exception):
    """Another process holds the run's lock."""


class Journal:
    def __init__(self, run: RunDir) -> None:
        self.run = run
        self._size = -1

    def status(self) -> RunStatus:
        return fold(self.run.path, read_lines(self.run.journal))

    def changed(self) -> bool:
        """Whether it has grown since this was last asked."""
        with self.run.journal.open("rb") as file:
            before, self._size = self._size, file.seek(0, os.SEEK_END)
        return before != self._size

    def append(self, event: str, **fields: Any) -> Event:
        plain = {k: dataclasses.asdict(v) if dataclasses.is_dataclass(v) else v for k, v in fields.items()}  # type: ignore[arg-type]
        record = {"time": round(time.time(), 3), "event": event, **plain}
        with self.locked():
            append_line(self.run.journal, record, durable=True)
        return record

    @contextlib.contextmanager
    def locked(self, timeout: float = LOCK_SECONDS) -> Iterator[None]:
        """Hold this from reading the status to appending what follows from it. It may be taken again inside."""
        try:
            self._lock.acquire(timeout=timeout)
        except TimeoutError as error:
            raise Busy(f"Another clusterrun process holds {self._lock.lock_file}.") from error
        try:
            yield
        finally:
            self._lock.release()

    @functools.cached_property
    def _lock(self) -> BaseFileLock:
        from filelock import FileLock, SoftFileLock  # slow to import, and most commands only read

        # Every change takes the lock. Another user's run holds their commands, and its job is not in our queue.
        if not self.run.is_own():
            raise BadInput(f"{self.run.path} belongs to another user, and only its owner can change a run.")
        if _has_flock(self.run.lock):
            return FileLock(self.run.lock, mode=0o600)
        return SoftFileLock(self.run.lock.with_suffix(".soft"), mode=0o600)


def _has_flock(path: Path) -> bool:
    """Some NFS, Lustre and Cray mounts have none, which older releases of filelock take for a lock that is held."""
    with open(path, "a+b", opener=private) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True
