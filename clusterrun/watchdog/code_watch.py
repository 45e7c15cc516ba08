"""Journals it when an attempt starts on other code than the run was submitted with."""

from __future__ import annotations

import contextlib
import threading

from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.events import Event
from clusterrun.runs.provenance import changed_files, describe_changes, read_provenance
from clusterrun.watchdog.owned_journal import OwnedJournal, RunLost

_LAST_WAIT_SECONDS = 2


class CodeWatch:
    def __init__(self, journal: OwnedJournal) -> None:
        self._journal = journal
        self._thread: threading.Thread | None = None

    def hear(self, event: Event) -> None:
        if isinstance(event, events.AttemptStarted):
            # On a side thread: reading a source tree from shared storage must not hold up a recovery.
            thread = threading.Thread(target=self._compare, args=(event.number,), daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._thread = thread

    def close(self) -> None:
        if self._thread:
            self._thread.join(_LAST_WAIT_SECONDS)

    def _compare(self, attempt: int) -> None:
        provenance = read_provenance(self._journal.run)
        if not provenance or not (changed := changed_files(provenance)):
            return
        with contextlib.suppress(OSError, BadInput, RunLost), self._journal.locked() as status:
            told = [event.files for event in status.history if isinstance(event, events.CodeChanged)]
            if told[-1:] != [changed]:
                text = f"{describe_changes(changed)} Attempt {attempt} runs the new code."
                self._journal.record(events.CodeChanged(attempt, changed, text))
