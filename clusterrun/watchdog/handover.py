"""Takes a run to a new allocation: requeues this job, or submits another."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from clusterrun.backends.errors import Refused, SchedulerError, Unreachable, with_second_try
from clusterrun.backends.slurm.commands import sigterm_held_back
from clusterrun.backends.submission import queue_for, readmission, send
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Route
from clusterrun.rules import lifecycle
from clusterrun.rules.lifecycle import Life
from clusterrun.runs.plans import read_environment
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.owned_journal import OwnedJournal, RunLost

_FIRST_PAUSE_SECONDS = 0.3
_LONGEST_PAUSE_SECONDS = 60


class Handover:
    def __init__(self, journal: OwnedJournal, watch: AllocationWatch) -> None:
        self._journal = journal
        self._watch = watch
        self._allocation = watch.allocation

    def run(self, routes: Sequence[Route]) -> None:
        """Tries each route in turn. When it returns, the run is in the queue or has ended."""
        refusals = []
        for route in routes:
            try:
                _insist(functools.partial(self._take, route))
            except Refused as refusal:
                refusals.append(f"{route}: {refusal}")
            else:
                self._exclude_nodes_if_requeued()
                return
        with self._journal.locked() as status:
            why = Diagnosis(Cause.ERROR, f"SLURM gave it no new allocation. {' '.join(refusals)}")
            self._journal.record(lifecycle.end_run(status.life, why))

    def _take(self, route: Route) -> None:
        with self._journal.locked() as status:
            if status.life.is_over:
                raise RunLost
            if status.life.state is lifecycle.LifeState.QUEUED:
                return  # sbatch's answer was lost, and meanwhile a user's command has found the new job
            if self._end_if_cancelled(status.life, self._watch.logged_ending()):
                return
            # `scontrol requeue` would revive even a cancelled job, so this must be the last thing before it.
            state = self._allocation.state()
            if state.ending is Cause.CANCELLED and self._end_if_cancelled(
                status.life, self._watch.schedulers_word(state)
            ):
                return
            if state.requeued or route is Route.REQUEUE:
                if not state.requeued:
                    self._allocation.requeue()
                self._journal.record(events.Requeued())
            else:
                self._resubmit()

    def _resubmit(self) -> None:
        # With the environment of the first submission: ours has been through `setup` already.
        job_id = send(self._journal.store, read_environment(self._journal.run), after=self._allocation.job_id)
        status = self._journal.status()
        if self._end_if_cancelled(status.life, self._watch.logged_ending()):
            with contextlib.suppress(SchedulerError):  # or it starts, finds the run ended, and exits
                with_second_try(lambda: queue_for(status).cancel(job_id))

    def _exclude_nodes_if_requeued(self) -> None:
        """A new job got its list from `sbatch`. A requeued one can take it only now that it waits again."""
        with self._journal.locked() as status:
            if status.life.is_over or status.job_id != self._allocation.job_id or not status.excluded_nodes:
                return
            env = read_environment(self._journal.run)
        try:
            _insist(lambda: self._allocation.exclude(status.excluded_nodes, env))
        except Refused as refusal:
            self._journal.record(readmission(status.excluded_nodes[-1], refusal))

    def _end_if_cancelled(self, life: Life, schedulers_word: Diagnosis | None) -> bool:
        if cancelled := lifecycle.cancellation(life, schedulers_word):
            self._journal.record(lifecycle.end_run(life, cancelled))
        return cancelled is not None


def _insist(call: Callable[[], None]) -> None:
    """Sits out an outage of the controller, however long. Raises Refused at the second refusal."""
    pause = _FIRST_PAUSE_SECONDS
    refused_before = False
    while True:
        try:
            with sigterm_held_back():
                return call()
        except Refused:
            if refused_before:
                raise
            refused_before = True
        except Unreachable:
            pass
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
