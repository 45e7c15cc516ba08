"""The lock on a run's journal: flock where the file system has it, and else a leased file."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from pathlib import Path
from typing import Protocol

from clusterrun.runs.files import private
from clusterrun.runs.layout import RunDir

LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 30
_POLL_SECONDS = 0.05


class Lock(Protocol):
    """A thread that holds it may take it again."""

    def acquire(self, timeout: float) -> object:
        """Raises TimeoutError."""

    def release(self) -> None: ...


def lock_for(run: RunDir) -> Lock:
    if not _has_flock(run.lock):
        return LeasedLock(run.leased_lock)
    from filelock import FileLock  # slow to import, and most commands only read

    return FileLock(run.lock, mode=0o600)


def _has_flock(path: Path) -> bool:
    """Some NFS, Lustre and Cray mounts have none, which older releases of filelock take for a lock that is held."""
    with open(path, "a+b", opener=private) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return True


class LeasedLock:
    """A file that exists while the lock is held.

    Nothing removes it when its holder dies, or the holder's node. So the holder keeps adding to the file, and a waiter
    that has seen no change for a whole lease removes it. The waiter counts on its own clock: a file's time comes from
    another machine's.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._among_threads = threading.RLock()
        self._depth = 0
        self._token = b""
        self._released = threading.Event()

    def acquire(self, timeout: float) -> None:
        """The timeout applies to a holder that shows signs of life. A silent one is always waited out and replaced."""
        if not self._among_threads.acquire(timeout=timeout):
            raise TimeoutError
        try:
            if not self._depth:
                self._take(give_up=time.monotonic() + timeout)
        except BaseException:
            self._among_threads.release()
            raise
        self._depth += 1

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._released.set()
            with contextlib.suppress(OSError):
                if self._read().rstrip(b".") in (self._token, b""):  # after a long suspension it may be another's
                    self._path.unlink()
        self._among_threads.release()

    def _take(self, give_up: float) -> None:
        seen: bytes | None = None
        silent_seconds = 0.0
        while not self._try_to_create():
            contents = self._read()
            if seen is not None and contents != seen:
                if time.monotonic() >= give_up:
                    raise TimeoutError
                silent_seconds = 0.0
            seen = contents
            if silent_seconds >= LEASE_SECONDS:
                self._remove_abandoned(contents, leases=int(silent_seconds // LEASE_SECONDS))
            time.sleep(_POLL_SECONDS)
            silent_seconds += _POLL_SECONDS  # not by the clock, which runs on while both are suspended

    def _try_to_create(self) -> bool:
        try:
            descriptor = private(str(self._path), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_SYNC)
        except FileExistsError:
            return False
        self._token = os.urandom(8).hex().encode()
        self._released = threading.Event()
        with contextlib.suppress(OSError):  # a full disk must still let the run be ended
            os.write(descriptor, self._token)
        threading.Thread(target=_renew, args=(descriptor, self._released), daemon=True).start()
        return True

    def _remove_abandoned(self, contents: bytes, leases: int) -> None:
        # Waiters take turns here, or one might remove the lock that another has just taken. Should one die during its
        # turn, the turn has a new name after another lease.
        turn = self._path.with_name(f"{self._path.name}.removing-{leases}")
        with contextlib.suppress(FileExistsError):
            turn.touch(exist_ok=False)
            if self._read() == contents:
                self._path.unlink(missing_ok=True)
            turn.unlink()

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return b""


def _renew(descriptor: int, released: threading.Event) -> None:
    while not released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
        with contextlib.suppress(OSError):
            os.write(descriptor, b".")
    os.close(descriptor)
