"""The journal: everything that happened to a run, in order, written before it is acted on.

It is a file of JSON lines that is only ever appended to. Reading takes no lock. Writing does, and every event is first
checked against the run's life cycle, so no writer can take a run where it may not go.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.events import Event
from clusterrun.rules import lifecycle
from clusterrun.runs.files import append_line, read_lines
from clusterrun.runs.journal.encoding import encode
from clusterrun.runs.journal.fold import fold
from clusterrun.runs.journal.lock import Lock, lock_for
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir

LOCK_SECONDS = 600  # its holder may be waiting for a slow `sbatch`


class Busy(BadInput):
    """Another process holds the run's lock."""


class Journal:
    def __init__(self, run: RunDir) -> None:
        self.run = run
        self._size = -1

    def status(self) -> RunStatus:
        """Raises OSError where the file can't be opened, and BadInput where this release can't understand it."""
        try:
            return fold(self.run.path, read_lines(self.run.journal))
        except (ValueError, LookupError, TypeError) as error:
            raise BadInput(
                f"{self.run.journal} can't be read ({error}). It is damaged, or from a newer clusterrun."
            ) from error

    def changed(self) -> bool:
        """Whether it has grown since this was last asked."""
        before = self._size
        with self.run.journal.open("rb") as file:
            self._size = file.seek(0, os.SEEK_END)
        return self._size != before

    def append(self, event: Event) -> Event:
        """Returns the event with its time. Raises NotAllowed if the run's state forbids it."""
        with self.locked():
            life = lifecycle.Life() if isinstance(event, events.Created) else self.status().life
            lifecycle.check(life, event)
            event = replace(event, time=round(time.time(), 3))
            append_line(self.run.journal, encode(event), durable=True)
            if lifecycle.advance(life, event).is_over or isinstance(event, events.ResumeRefused):
                self.run.environment.unlink(missing_ok=True)  # it may hold secrets, and only a live run needs it
        return event

    @contextlib.contextmanager
    def locked(self, timeout: float | None = None) -> Iterator[None]:
        """Hold this from reading the status to appending what follows from it. It may be taken again inside."""
        self.run.path.stat()  # or the lock would make a deleted run's folder anew
        try:
            self._lock.acquire(timeout=LOCK_SECONDS if timeout is None else timeout)
        except TimeoutError as error:
            raise Busy(
                f"Another clusterrun process is changing {self.run.path}, and has not let go of it.\n"
                "Try again later. If that process is stopped or stuck, end it."
            ) from error
        try:
            yield
        finally:
            self._lock.release()

    @functools.cached_property
    def _lock(self) -> Lock:
        # Every change takes the lock. Another user's run holds their commands, and its job is not in our queue.
        if not self.run.is_own():
            raise BadInput(f"{self.run.path} belongs to another user, and only its owner can change a run.")
        return lock_for(self.run)
