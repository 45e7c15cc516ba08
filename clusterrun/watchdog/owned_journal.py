"""The journal as a supervisor uses it: every write first makes sure that the run is still this supervisor's."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from clusterrun.backends.base import Allocation
from clusterrun.errors import BadInput
from clusterrun.records.events import Event
from clusterrun.rules import lifecycle
from clusterrun.rules.diagnosis.slurm_log import OWN_LINE
from clusterrun.rules.lifecycle import Life, NotAllowed
from clusterrun.runs.journal.event_text import describe
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Busy, Journal
from clusterrun.runs.layout import RunDir
from clusterrun.watchdog.disk_reserve import DiskReserve

_REMARK_SECONDS = 1


class RunLost(Exception):
    """The run has gone on without this supervisor, or was ended from outside: SLURM gave this node up for dead."""


class OwnedJournal:
    def __init__(self, run: RunDir, allocation: Allocation) -> None:
        self.run = run
        self.store = Journal(run)
        self.disk_reserve = DiskReserve(run.disk_reserve)
        self.listeners: list[Callable[[Event], None]] = []  # each hears every event, and must not block or raise
        self._allocation = allocation
        self._life = Life()
        self._is_behind = False  # the journal has grown, and reading it has yet to succeed

    def status(self) -> RunStatus:
        """Raises RunLost."""
        status = self.store.status()
        if lifecycle.is_superseded(status.life, self._allocation.job_id, self._allocation.restarts):
            raise RunLost
        self._life = status.life
        return status

    def life(self) -> Life:
        """Cheap enough for every pass. While the journal can't be read, it is the last that was. Raises RunLost."""
        with contextlib.suppress(OSError, BadInput):
            self._is_behind |= self.store.changed()
            if self._is_behind:
                self.status()
                self._is_behind = False
        return self._life

    @contextlib.contextmanager
    def locked(self) -> Iterator[RunStatus]:
        """The status, which nobody else changes until the block ends. It waits for as long as another has the lock."""
        with contextlib.ExitStack() as stack:
            while True:
                with contextlib.suppress(Busy):
                    stack.enter_context(self.store.locked())
                    break
            yield self.status()

    def record(self, event: Event) -> None:
        with self.locked() as status:
            try:
                written = self._append(event)
            except NotAllowed:
                if status.life.is_over:
                    raise RunLost from None
                raise
        if text := describe(written):
            with contextlib.suppress(OSError):
                print(f"{OWN_LINE}{time.strftime('%F %T')} {' '.join(text.split())}", flush=True)
        for listener in self.listeners:
            listener(written)

    def remark(self, event: Event) -> bool:
        """Record what only informs. False if the lock or the disk did not allow it, which must not hold up the job."""
        try:
            with self.store.locked(timeout=_REMARK_SECONDS):
                self.record(event)
        except (OSError, BadInput, NotAllowed):
            return False
        return True

    def _append(self, event: Event) -> Event:
        try:
            return self.store.append(event)
        except OSError as error:
            if not self.disk_reserve.give_up_after(error):
                raise
            return self.store.append(event)
