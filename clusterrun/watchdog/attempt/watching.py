"""Watches one attempt, from the start of its workers until there is a reason to end it.

Ten times a second it reads the heartbeats and asks, in this order: has the program finished, does something outside
end it, has it crashed, does it hang? The answers come from `rules/`. `investigation.py` finds the cause of a
fault, and `ending.py` then saves what can be saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from clusterrun.backends.base import Tasks
from clusterrun.probe.measurements import NONE
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records import events
from clusterrun.records.attempt import Attempt, Diagnosis, Outcome
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.checks.training import saves_nothing
from clusterrun.rules.diagnosis.crashes import unless_the_disk_was_full
from clusterrun.rules.lifecycle import LifeState
from clusterrun.rules.memory_growth import MemoryWatch
from clusterrun.rules.progress import measure
from clusterrun.rules.ranks import has_left, quit_on_sigterm
from clusterrun.rules.saving import reached_step, saved_step
from clusterrun.rules.stalls.deadlines import Deadlines
from clusterrun.runs.live.orders import Launch
from clusterrun.runs.live.progress import read_history, read_progress
from clusterrun.runs.plans import timeouts_of
from clusterrun.spec.plan import Plan
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt.checks import Checks
from clusterrun.watchdog.attempt.divergence import DivergenceWatch
from clusterrun.watchdog.attempt.ending import Ending
from clusterrun.watchdog.attempt.given_checkpoint import unless_the_checkpoint_was_damaged
from clusterrun.watchdog.attempt.investigation import Investigation
from clusterrun.watchdog.attempt.reporter import Reporter
from clusterrun.watchdog.attempt.workers import Workers
from clusterrun.watchdog.owned_journal import OwnedJournal

_PASS_SECONDS = 0.1
_RECENT_WORK_SECONDS = 5


class LiveAttempt:
    def __init__(self, plan: Plan, journal: OwnedJournal, watch: AllocationWatch, launch: Launch, tasks: Tasks) -> None:
        self._journal = journal
        self._allocation_watch = watch
        self._tasks = tasks
        self._blame_checkpoint = partial(
            unless_the_checkpoint_was_damaged, job=plan.job, run=journal.run, launch=launch
        )
        self._folder = journal.run.attempt(launch.attempt)
        self._only_reports = plan.job.recovery.via == "none"
        self.workers = Workers(self._folder, launch.nodes, launch.tasks_per_node)
        self.ending = Ending(journal, watch, self.workers, tasks, launch, plan.job.checkpoint.timeout)
        self._investigation = Investigation(plan, journal, watch, self._folder, self.workers, tasks)
        self._job_log_offset = watch.log_size()  # what SLURM said of an earlier attempt explains nothing in this one
        self._memory = MemoryWatch()
        self._told_where_to_resume = plan.job.resume is not None
        self._reporter = Reporter(self._folder, journal, watch, self._seen_to_save_nothing)
        self._checks = Checks(plan, journal, self.workers)
        self._has_saved_before = any(each.outcome.observed.checkpoints_saved for each in journal.status().attempts)
        self._divergence = DivergenceWatch(journal, self.workers, stops=plan.job.recovery.stops_on_nan)
        self._deadlines = Deadlines(timeouts_of(plan), self.workers.tasks, self.workers.clock.now())
        self._verdict = self._deadlines.observe(self.workers.clock.now(), [])
        # The last checkpoint with a step after it, which tells a routine one from one taken on a crash or a signal.
        self._routine_checkpoint = NONE
        self._left_alone: Diagnosis | None = None  # what was diagnosed under `via: none`

    def watch(self) -> Diagnosis | None:
        """Returns why the attempt must end, once what can be saved is saved. None if the program has finished."""
        while True:
            ranks = self.workers.poll()
            self._memory.observe(ranks)
            if saved_step(ranks) < reached_step(ranks):
                self._routine_checkpoint = saved_step(ranks)
            if diverged := self._divergence.look():
                return self._last_report(self._stop_after_fault(diverged))
            if self._succeeded():
                return self._last_report(None)
            if planned := self._interruption():
                return self._last_report(self._stop_as_planned(planned))
            if self._crashed():
                diagnosis = self._investigation.crash(lambda: self._succeeded() or self._interruption())
                if diagnosis is None:
                    continue
                diagnosis = unless_the_disk_was_full(diagnosis, self._journal.disk_reserve.full)
                diagnosis = self._blame_checkpoint(diagnosis, self.workers.ranks)
                if not self._only_reports or self._tasks.poll() is not None:
                    return self._last_report(self._stop_after_fault(diagnosis))
                self._leave_alone(diagnosis)
            elif diagnosis := self._look_for_hang(ranks):
                return self._last_report(self._look_closer(self._stop_after_fault(diagnosis)))
            elif diagnosis := self._checks.while_running():
                return self._last_report(self._stop_after_check(diagnosis))
            self._reporter.update(self.workers.clock.now(), self.workers.ranks, self._verdict)
            self.workers.rest(_PASS_SECONDS)

    def take_over(self, attempt: Attempt) -> Diagnosis | None:
        """Like `watch`, for an attempt whose supervisor has died. Only under `via: none` may it run on."""
        self._job_log_offset = self._allocation_watch.log_offset
        if progress := read_progress(self._folder):
            self.workers.clock.skip(progress.seconds)
            self._deadlines.forgive(self.workers.clock.now())
            self._reporter.go_on_from(read_history(self._folder), progress, attempt.notes)
        self._routine_checkpoint = saved_step(self.workers.poll())
        if self._only_reports:
            self._left_alone = attempt.diagnosis
            return self.watch()
        if self._succeeded():
            return self._last_report(None)
        if attempt.diagnosis and attempt.diagnosis.stop_reason:
            return self._last_report(attempt.diagnosis)
        if attempt.diagnosis and not attempt.diagnosis.cause.traits.routine:
            return self._last_report(self._stop_after_fault(attempt.diagnosis))
        why = self._interruption() or attempt.diagnosis or Diagnosis(Cause.KILLED, "its supervisor died")
        return self._last_report(self._stop_as_planned(why))

    def outcome(
        self, earlier: Sequence[Attempt], diagnosis: Diagnosis | None, *, new_checkpoint: bool | None
    ) -> Outcome:
        now = self.workers.clock.now()
        outcome = measure(
            self.workers.ranks,
            earlier,
            diagnosis.cause if diagnosis else None,
            start=self._checks.start,
            new_checkpoint=new_checkpoint,
            seconds=now,
            startup_seconds=self._reporter.first_step_at or 0.0,
            unsaved_seconds=self._reporter.unsaved_seconds(now),
        )
        return replace(outcome, growth=self._memory.growth())

    def _succeeded(self) -> bool:
        """Exit status 0 is not enough: many programs exit with it when they are told to stop."""
        ranks = self.workers.ranks
        if self.workers.orders.end or any(rank.terminated or rank.stop_seen or quit_on_sigterm(rank) for rank in ranks):
            return False
        return all(code == 0 for code in self.workers.exit_codes())

    def _interruption(self) -> Diagnosis | None:
        ranks = self.workers.ranks
        return self._allocation_watch.interruption(
            saves=any(rank.cooperates or rank.saves for rank in ranks),
            workers_signalled=any(rank.terminated for rank in ranks),
            runs_to_the_limit=self._seen_to_save_nothing(),
        )

    def _seen_to_save_nothing(self) -> bool:
        return not self._told_where_to_resume and not self._has_saved_before and saves_nothing(self.workers.ranks)

    def _crashed(self) -> bool:
        if self._tasks.poll() is not None:
            return True
        if self._left_alone:
            return False
        return any(rank.exit_code or rank.worker_lost or quit_on_sigterm(rank) for rank in self.workers.ranks)

    def _look_for_hang(self, ranks: Sequence[Heartbeat]) -> Diagnosis | None:
        now = self.workers.clock.now()
        self._verdict = verdict = self._deadlines.observe(now, ranks, readable=self.workers.readable)
        if not any(rank.handling or has_left(rank) for rank in ranks):
            self._investigation.remember(ranks, self._deadlines.worked_since(now - _RECENT_WORK_SECONDS))
        if verdict.roll_call:
            self.workers.order(roll_call=verdict.roll_call)
        if self._left_alone and self._left_alone.hung and verdict.stalled_seconds == 0:
            journalled_as_hung = self._journal.life().state is LifeState.DIAGNOSED
            if not journalled_as_hung or self._journal.remark(events.Recovered()):
                self._left_alone = None
        if not verdict.hung or self._left_alone:
            return None

        waits_for_children = any(rank.activity is Activity.EXITING for rank in ranks)
        if waits_for_children and not self.workers.orders.end_children and not self._only_reports:
            text = "The program reached its end, but its child processes would not. Ended them."
            self._journal.remark(events.Note(text))
            self.workers.order(end_children=True)
            self._deadlines.forgive(now)
            return None
        diagnosis = self._investigation.hang(verdict)
        if self._only_reports:
            self._leave_alone(diagnosis)
            self._left_alone = self._look_closer(diagnosis)
            return None
        return diagnosis

    def _look_closer(self, diagnosis: Diagnosis) -> Diagnosis:
        """Comes after the rescue, as nothing may put that at risk."""
        if (found := self._investigation.closer_look(diagnosis)) is None:
            return diagnosis
        closer, heartbeats = found
        self.ending.keep_heartbeats(heartbeats)
        if closer.summary != diagnosis.summary:
            self.ending.journal_diagnosis(closer)
        return closer

    def _leave_alone(self, diagnosis: Diagnosis) -> None:
        self._left_alone = diagnosis
        self.ending.record(diagnosis)

    def _stop_after_fault(self, diagnosis: Diagnosis) -> Diagnosis:
        saved_before = saved_step(self.workers.ranks) if diagnosis.hung else self._routine_checkpoint
        diagnosis = self._divergence.overrule(diagnosis) or diagnosis
        self.ending.record(diagnosis)
        if diagnosis.cause is not Cause.DIVERGED:
            self.ending.save_after_fault(saved_before)
        return diagnosis

    def _stop_as_planned(self, why: Diagnosis) -> Diagnosis | None:
        self.ending.record(why)
        self.ending.save_before_planned_stop(why.cause, self._routine_checkpoint, self._deadlines.longest_step)
        return None if self._succeeded() else why

    def _stop_after_check(self, diagnosis: Diagnosis) -> Diagnosis | None:
        if not diagnosis.stop_reason:
            return self._stop_as_planned(diagnosis)
        self.ending.record(diagnosis)  # and nothing is saved: these steps are not the experiment's
        return diagnosis

    def _last_report(self, diagnosis: Diagnosis | None) -> Diagnosis | None:
        """Write the final progress. A kill turns out to be SLURM's own, if its line has reached the log by now."""
        if diagnosis and (diagnosis.cause is Cause.KILLED or not diagnosis.confirmed):
            logged = self._allocation_watch.allocation.why_ended(self._job_log_offset)
            if logged and (diagnosis.cause is Cause.KILLED or logged.cause is Cause.HOST_MEMORY):
                diagnosis = logged
        diagnosis = self._checks.at_the_end(diagnosis)
        self._reporter.update(self.workers.clock.now(), self.workers.ranks, self._verdict, last=True)
        return diagnosis

    def unless_diverged(self, diagnosis: Diagnosis | None) -> Diagnosis | None:
        """For when the processes have ended: a refused save on SIGTERM, or the exit itself, may show a divergence."""
        return self._divergence.overrule(diagnosis)
