"""Journals it when an attempt starts on other code than the run was submitted with."""

from __future__ import annotations

import contextlib
import threading

from clusterrun.runs.journal.status import Event
from clusterrun.runs.journal.store import Busy
from clusterrun.runs.provenance import changed_files, describe_changes, read_provenance
from clusterrun.watchdog.tenure import Superseded, Tenure

_LAST_WAIT_SECONDS = 2


class CodeWatch:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure = tenure
        self._thread: threading.Thread | None = None

    def hear(self, event: Event) -> None:
        if event["event"] == "attempt_started":
            # On a side thread: reading a source tree from shared storage must not hold up a recovery.
            thread = threading.Thread(target=self._compare, args=(event["number"],), daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._thread = thread

    def close(self) -> None:
        if self._thread:
            self._thread.join(_LAST_WAIT_SECONDS)

    def _compare(self, attempt: int) -> None:
        provenance = read_provenance(self._tenure.journal.run)
        if not provenance or not (changed := changed_files(provenance)):
            return
        with contextlib.suppress(OSError, Busy, Superseded):
            told = [
                event["files"] for event in self._tenure.journal.status().events if event["event"] == "code_changed"
            ]
            if told[-1:] != [changed]:
                text = f"{describe_changes(changed)} Attempt {attempt} runs the new code."
                self._tenure.say("code_changed", attempt=attempt, files=changed, text=text)
