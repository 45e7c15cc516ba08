"""Room held back on the run's disk, so that a run that fills it can still be ended and explained."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path

_BYTES = 256 * 1024


class DiskReserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.full = ""  # the system's words, once the disk has been full during this attempt

    def renew(self) -> None:
        self.full = ""
        self._try_to_write(self._path, _BYTES)

    def check(self) -> None:
        """Find out whether the disk is full just now."""
        trial = self._path.with_suffix(".trial")
        self._try_to_write(trial, 4096)
        with contextlib.suppress(OSError):
            trial.unlink()

    def _try_to_write(self, path: Path, size: int) -> None:
        try:
            path.write_bytes(os.urandom(size))  # which no file system can compress
        except OSError as error:
            self.give_up_after(error)

    def give_up_after(self, error: OSError) -> bool:
        """Free the room if the error says that the disk is full. Returns whether it does."""
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return False
        self.full = os.strerror(error.errno)
        self.release()
        return True

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
