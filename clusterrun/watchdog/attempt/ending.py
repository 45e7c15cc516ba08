"""Ends an attempt: journals the diagnosis, gets a checkpoint where it can, and stops its processes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from clusterrun.backends.base import Tasks
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.saving import describe_rescue
from clusterrun.runs.live.heartbeats import write_heartbeats
from clusterrun.runs.live.orders import CANCEL_GRACE_SECONDS, Launch
from clusterrun.watchdog.allocation_watch import HANDOVER_SECONDS, AllocationWatch
from clusterrun.watchdog.attempt import rescue
from clusterrun.watchdog.attempt.workers import Workers
from clusterrun.watchdog.owned_journal import OwnedJournal
from clusterrun.worker.scratch import sweep

_END_SECONDS = 90
_SIGNALLED_SECONDS = 2.5  # SIGKILL follows SIGTERM after KillWait, and the journal must come before it
_KILL_WAIT_SECONDS = 25  # just under SLURM's default, so that workers can still clean up


class Ending:
    def __init__(
        self,
        journal: OwnedJournal,
        watch: AllocationWatch,
        workers: Workers,
        tasks: Tasks,
        launch: Launch,
        save_seconds: float,
    ) -> None:
        self._journal = journal
        self._watch = watch
        self._workers = workers
        self._tasks = tasks
        self._launch = launch
        self._save_seconds = save_seconds  # checkpoint.timeout
        self._processes_ended = False

    def record(self, diagnosis: Diagnosis) -> None:
        self.keep_heartbeats(self._workers.ranks)
        self.journal_diagnosis(diagnosis)

    def keep_heartbeats(self, ranks: Sequence[Heartbeat]) -> None:
        with contextlib.suppress(OSError):  # on a full disk the job must still be ended
            write_heartbeats(self._workers.attempt.snapshot, ranks)

    def journal_diagnosis(self, diagnosis: Diagnosis) -> None:
        with contextlib.suppress(OSError):
            self._journal.record(events.Diagnosed(diagnosis))

    def save_after_fault(self, saved_before: int) -> None:
        """`saved_before` is the step that a checkpoint held anyway, so that the journal can say what was gained."""
        self._tell_of_save(saved_before, rescue.rescue(self._workers, self._time_to_save()))
        if all(rank.cooperates for rank in self._workers.ranks):  # it has saved all that it can
            self._workers.order(grace_seconds=0.1)

    def save_before_planned_stop(self, cause: Cause, saved_before: int, step_seconds: float) -> None:
        self._tell_of_save(saved_before, rescue.save_before_stop(self._workers, self._time_to_save(), step_seconds))
        if not any(rank.cooperates for rank in self._workers.ranks):
            self._workers.order(grace_seconds=self._time_for_own_handler(cause))

    def end_processes(self) -> bool:
        """False if they won't go. Once SLURM is ending the job this returns at once, as the journal must come first."""
        if self._watch.being_ended:
            return True
        gone = self._order_and_wait(or_until_signalled=True)
        if self._watch.being_ended:
            return True
        self._clean_up(gone)
        return gone

    def let_saves_finish(self) -> None:
        """For a job that SLURM is ending. Were the supervisor to exit, a program that is saving would be killed."""
        if not self._processes_ended:
            workers = self._workers
            workers.wait_until(lambda: not any(rank.saving and rank.live for rank in workers.ranks), self._save_seconds)
            self._clean_up(self._order_and_wait())

    def end_processes_of_lost_run(self) -> None:
        """The run has ended or moved on without us. The program may still save on SIGTERM, if it is quick."""
        if not self._processes_ended:
            self._workers.order(grace_seconds=CANCEL_GRACE_SECONDS)
            self._clean_up(self._order_and_wait())

    def _order_and_wait(self, *, or_until_signalled: bool = False) -> bool:
        def nothing_to_wait_for() -> bool:
            return self._tasks.poll() is not None or (or_until_signalled and self._watch.being_ended)

        workers = self._workers
        # Where every program has exited, the workers end by themselves. The order is then left out: a supervisor that
        # takes over would read it as a sign that the program was cut short.
        if None in workers.exit_codes():
            workers.order(end=True)
        patience = workers.orders.grace_seconds + (_END_SECONDS if workers.orders_delivered else 0)
        return workers.wait_until(nothing_to_wait_for, patience)

    def _clean_up(self, gone: bool) -> None:
        self._processes_ended = True
        if not gone:
            self._tasks.kill()
        if not self._workers.all_ended() or any(rank.worker_lost for rank in self._workers.ranks):
            sweep(self._launch.run_key, up_to_attempt=self._launch.attempt)

    def _time_for_own_handler(self, cause: Cause) -> float:
        """A program that we can't ask to save may do so on SIGTERM."""
        if cause is Cause.CANCELLED:
            return CANCEL_GRACE_SECONDS
        return _KILL_WAIT_SECONDS if self._watch.being_ended else max(1.0, self._time_to_save())

    def _time_to_save(self) -> float:
        if self._watch.being_ended:
            return _SIGNALLED_SECONDS
        left = self._watch.seconds_left()
        kept_for_handover = min(HANDOVER_SECONDS, left / 2)
        return max(0.0, min(self._save_seconds, left - kept_for_handover))

    def _tell_of_save(self, saved_before: int, obstacle: str) -> None:
        ranks = self._workers.ranks
        if self._watch.signalled and any(rank.saving for rank in ranks):
            return  # the save goes on, and how it ends is not yet known
        if text := describe_rescue(ranks, saved_before, obstacle):
            with contextlib.suppress(OSError):
                self._journal.record(events.Rescue(text))
