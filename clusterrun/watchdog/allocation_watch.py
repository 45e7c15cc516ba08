"""Everything outside the program that can end an attempt: a signal, the time limit, a person.

A healthy run leaves the controller alone. It is asked once at the start, for the time limit, and after that only when
something has happened.
"""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace

from clusterrun.backends.base import Allocation, AllocationState
from clusterrun.backends.errors import SchedulerError, with_second_try
from clusterrun.probe.durations import format_duration
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.rules import lifecycle
from clusterrun.rules.diagnosis.slurm_log import job_ending
from clusterrun.runs.step_logs import own_jobs_ending
from clusterrun.spec.job import Job
from clusterrun.watchdog.owned_journal import OwnedJournal, RunLost

HANDOVER_SECONDS = 30
_LOG_LINE_SECONDS = 1.5  # SLURM ends a job's steps one after another, so its line may come after the first signal
_FIRST_RETRY_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 60.0
_CLOSE_ENOUGH_SECONDS = 5
_TELLING_SHARE = 0.25  # of the time limit


def stop_margin(limit_seconds: float, save_seconds: float) -> float:
    """How long before the time limit to stop. It is at most a quarter, or a short limit would be all margin."""
    return min(save_seconds + HANDOVER_SECONDS, limit_seconds / 4)


class AllocationWatch:
    def __init__(self, allocation: Allocation, journal: OwnedJournal, job: Job) -> None:
        self.allocation = allocation
        self._journal = journal
        self._job = job
        self.signalled = False
        self.staging = False  # the `stage` lines are running
        # A requeued job appends to its old log. A restarted supervisor takes this from the journal instead.
        self.log_offset = self.log_size()
        self._limit_seconds = math.inf
        self._ends_at = math.inf
        self._ask_for_limit_at = 0.0  # never again, once there has been an answer
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._waited_seconds = 0.0  # for the controller's answers

    def on_signal(self, *_: object) -> None:
        self.signalled = True

    @property
    def being_ended(self) -> bool:
        """Whether SIGKILL is seconds away."""
        return self.signalled and self.allocation.kills_after_sigterm

    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def half_is_over(self) -> bool:
        return self.seconds_left() < self._limit_seconds / 2

    def margin(self, *, saves: bool) -> float:
        return stop_margin(self._limit_seconds, self._job.checkpoint.timeout if saves else 0)

    def ask_scheduler(self) -> AllocationState | None:
        """None where it gives no answer."""
        began = time.monotonic()
        try:
            state = with_second_try(self.allocation.state)
        except SchedulerError:
            return None
        finally:
            self._waited_seconds += time.monotonic() - began
        self._limit_seconds = state.limit_seconds or math.inf
        self._ends_at = math.inf if state.seconds_left is None else time.monotonic() + state.seconds_left
        self._ask_for_limit_at = math.inf
        return state

    def interruption(
        self, *, saves: bool = False, workers_signalled: bool = False, runs_to_the_limit: bool = False
    ) -> Diagnosis | None:
        """A reason to stop now, if there is one.

        `saves` says that the program needs time for a checkpoint. One that `runs_to_the_limit` has nothing to gain from
        an early stop, and might just finish.
        """
        life = self._journal.life()
        if life.is_over:
            raise RunLost
        if cancelled := lifecycle.cancellation(life):
            return cancelled
        if self.signalled or workers_signalled:
            return self._with_the_wait(self._with_failed_nodes(self._why_signalled()), life)
        self._learn_time_limit()
        stops_early = self._job.recovery.via != "none" and not runs_to_the_limit
        if stops_early and self.seconds_left() <= self.margin(saves=saves):
            self.ask_scheduler()  # an admin may have extended the job, and time spent suspended doesn't count
            if self.seconds_left() <= self.margin(saves=saves) + _CLOSE_ENOUGH_SECONDS:
                return self._with_the_wait(Diagnosis(Cause.TIME_LIMIT, "the allocation's time limit is near"), life)
        return None

    def logged_ending(self) -> Diagnosis | None:
        return self.allocation.why_ended(self.log_offset) or own_jobs_ending(self._journal.status())

    def log_size(self) -> int:
        log = self.allocation.log
        return log.stat().st_size if log.exists() else 0

    def schedulers_word(self, state: AllocationState | None) -> Diagnosis | None:
        """Why the job is ending, if it is. The log tells more than the state, but a cut-off node logs nothing."""
        if state is None or state.ending is None:
            return self.logged_ending()
        if state.running:
            return self.logged_ending() or job_ending(state.ending, "SLURM began the grace period")
        return self._await_logged_ending() or job_ending(state.ending, confirmed=False)

    def _learn_time_limit(self) -> None:
        if time.monotonic() >= self._ask_for_limit_at and not self.ask_scheduler():
            self._ask_for_limit_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def _why_signalled(self) -> Diagnosis:
        if found := self.logged_ending() or self.schedulers_word(self.ask_scheduler()) or self._await_logged_ending():
            return found
        if self.signalled:
            return job_ending(Cause.CANCELLED, "the supervisor was told to end")
        return Diagnosis(Cause.KILLED, "the workers got SIGTERM from outside")

    def _await_logged_ending(self) -> Diagnosis | None:
        give_up = time.monotonic() + _LOG_LINE_SECONDS
        while not (found := self.logged_ending()) and self.allocation.kills_after_sigterm:
            if time.monotonic() >= give_up:
                break
            time.sleep(0.05)
        return found

    def _with_the_wait(self, why: Diagnosis, life: lifecycle.Life) -> Diagnosis:
        """An allocation that an outage has used up before any attempt does not show that the next will be too short."""
        is_telling = self._waited_seconds >= _TELLING_SHARE * self._limit_seconds
        if why.cause is not Cause.TIME_LIMIT or life.attempts_with_holder or not is_telling:
            return why
        waited = format_duration(self._waited_seconds)
        seen = f"{waited} of the allocation went on waiting for SLURM's controller to answer"
        self._journal.remark(events.Note(f"{seen}."))
        return replace(why, evidence=(*why.evidence, seen), may_pass=True)

    def _with_failed_nodes(self, why: Diagnosis) -> Diagnosis:
        """SLURM's line in the log doesn't say which node it was. If it was ours, SLURM requeues with no line at all."""
        may_be_a_node = why.cause is Cause.NODE_FAILURE or (why.cause is Cause.REQUEUED and not why.confirmed)
        with contextlib.suppress(SchedulerError):
            if may_be_a_node and (nodes := with_second_try(self.allocation.failed_nodes)):
                summary = f"SLURM took {', '.join(nodes[:4])} for down"
                return replace(why, cause=Cause.NODE_FAILURE, summary=summary, culprit_nodes=nodes)
        return why
