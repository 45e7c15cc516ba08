"""Journals it when an attempt runs other code than the run was submitted with."""

from __future__ import annotations

import contextlib
import threading
from pathlib import Path

from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.events import Event
from clusterrun.rules.shell_use import may_write
from clusterrun.runs.code.store import unserved_files
from clusterrun.runs.provenance import Provenance, changed_files, describe_changes, digest, listed, read_provenance
from clusterrun.watchdog.owned_journal import OwnedJournal, RunLost

_LAST_WAIT_SECONDS = 2
_LOOK_SECONDS = 30  # for what the program's own processes report


class CodeWatch:
    def __init__(self, journal: OwnedJournal) -> None:
        self._journal = journal
        self._threads: list[threading.Thread] = []
        self._attempt_ended = threading.Event()

    def hear(self, event: Event) -> None:
        if isinstance(event, events.AttemptEnded):
            self._attempt_ended.set()
        if isinstance(event, events.AttemptStarted):
            self._attempt_ended = threading.Event()
            # On a side thread: reading a source tree from shared storage must not hold up a recovery.
            thread = threading.Thread(target=self._watch, args=(event.number, self._attempt_ended), daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._threads = [*self._threads[-1:], thread]

    def close(self) -> None:
        self._attempt_ended.set()
        for thread in self._threads:
            thread.join(_LAST_WAIT_SECONDS)

    def _watch(self, attempt: int, ended: threading.Event) -> None:
        with contextlib.suppress(OSError, BadInput, RunLost):
            if not (provenance := read_provenance(self._journal.run)):
                return
            changed = changed_files(self._journal.run, provenance)
            if provenance.snapshot:
                self._watch_snapshot(attempt, ended, provenance, changed)
            elif changed:
                self._record(attempt, changed, f"Attempt {attempt} runs the new code.")

    def _watch_snapshot(
        self, attempt: int, ended: threading.Event, provenance: Provenance, changed: dict[str, str]
    ) -> None:
        """Of the files that have changed, only those count that the attempt does not get from the snapshot."""
        unserved = {name: found for name, found in changed.items() if name in provenance.read_live}
        if served := changed.keys() - unserved.keys():
            text = f"Changed since the snapshot: {listed(served)}. Python and bash get them as they were."
            self._journal.remark(events.Note(text))
        workdir = Path(provenance.workdir).resolve()
        told: dict[str, str] = {}
        while True:
            is_last_look = ended.is_set()
            for path in map(Path, filter(None, unserved_files(self._journal.run, attempt))):
                name = str(path.relative_to(workdir) if path.is_relative_to(workdir) else path)
                if name not in unserved and not any(may_write(word, name) for word in provenance.bash_targets):
                    unserved[name] = digest(path)
            if unserved != told:
                told = dict(unserved)
                self._record(attempt, told, f"The snapshot does not cover that, so attempt {attempt} has the new code.")
            if is_last_look:
                return
            ended.wait(_LOOK_SECONDS)

    def _record(self, attempt: int, changed: dict[str, str], consequence: str) -> None:
        with self._journal.locked() as status:
            told = [event.files for event in status.history if isinstance(event, events.CodeChanged)]
            if told[-1:] != [changed]:
                self._journal.record(events.CodeChanged(attempt, changed, f"{describe_changes(changed)} {consequence}"))
