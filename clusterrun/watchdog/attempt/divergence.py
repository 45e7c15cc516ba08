"""Acts on `recovery.on_nan` during an attempt: journals a divergence once, and says whether it ends the attempt."""

from __future__ import annotations

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.rules.diagnosis.divergence import blame_divergence, diagnose_divergence
from clusterrun.watchdog.attempt.workers import Workers
from clusterrun.watchdog.owned_journal import OwnedJournal

_HEARTBEAT_SECONDS = 2  # the longest wait for one more


class DivergenceWatch:
    def __init__(self, journal: OwnedJournal, workers: Workers, *, stops: bool) -> None:
        self._journal = journal
        self._workers = workers
        self._stops = stops
        self._told = False

    def look(self) -> Diagnosis | None:
        """The divergence for which a running attempt must end, if there is one."""
        workers = self._workers
        if self._told or not (found := diagnose_divergence(workers.ranks)):
            return None
        # Each rank knows only its own samples, and only the one that saves knows the checkpoint.
        ticks = {rank.key: rank.tick for rank in workers.ranks}
        workers.wait_until(
            lambda: all(rank.ended or rank.tick != ticks.get(rank.key) for rank in workers.ranks), _HEARTBEAT_SECONDS
        )
        return self._act(diagnose_divergence(workers.ranks) or found)

    def overrule(self, ending: Diagnosis | None) -> Diagnosis | None:
        """`ending`, or the divergence behind it. None stands for a program that has exited with status 0."""
        divergence = blame_divergence(self._workers.ranks, ending)
        return (divergence and self._act(divergence)) or ending

    def _act(self, divergence: Diagnosis) -> Diagnosis | None:
        if self._stops:
            return divergence
        if not self._told:
            attempt = self._journal.status().attempts[-1]  # an earlier supervisor may have told it
            self._told = bool(attempt.divergence) or self._journal.remark(events.Diverged(divergence))
        return None
