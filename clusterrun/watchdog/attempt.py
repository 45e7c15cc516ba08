"""One attempt, from the start of its workers until its last process has gone."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from clusterrun.backends.base import Step
from clusterrun.probe.activity import Activity
from clusterrun.probe.durations import format_duration
from clusterrun.probe.slot import NONE
from clusterrun.records.attempt import Cause, Diagnosis
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.deadlines import Deadlines, Verdict
from clusterrun.rules.diagnosis.crashes import diagnose_crash, diagnose_victims, unless_the_disk_was_full
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.hangs import diagnose_hang
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.rules.ranks import has_left
from clusterrun.runs.layout import AttemptDir
from clusterrun.runs.live.heartbeats import write_heartbeats
from clusterrun.runs.live.orders import Launch
from clusterrun.runs.logs import TAIL_BYTES, read_log
from clusterrun.runs.plans import timeouts_of
from clusterrun.watchdog import rescue
from clusterrun.watchdog.reporter import Reporter
from clusterrun.watchdog.tenure import HANDOVER_SECONDS, Tenure
from clusterrun.watchdog.workers import Workers
from clusterrun.worker.scratch import sweep

_PASS_SECONDS = 0.1
_ANSWER_SECONDS = 5  # for a roll call after a crash, and for its culprit to follow its victims out
_LAST_WORD_SECONDS = 65  # a heartbeat may take this long to show on NFS
_END_SECONDS = 90
_SIGNALLED_SECONDS = 2.5  # SIGKILL follows SIGTERM after KillWait, and the journal must come before it
_KILL_WAIT_SECONDS = 25  # just under SLURM's default, so that workers can still clean up
_CANCEL_GRACE_SECONDS = 10
_LOG_BUDGET_BYTES = 16 * 2**20
_RECENT_WORK_SECONDS = 5


class LiveAttempt:
    def __init__(self, tenure: Tenure, folder: AttemptDir, launch: Launch, step: Step) -> None:
        self._tenure, self._folder, self._launch, self._step = tenure, folder, launch, step
        self._job = tenure.plan.job
        self._signatures = Signatures((row.cause, row.pattern) for row in tenure.plan.site.signatures)
        self.fleet = Workers(folder, launch.nodes, launch.tasks_per_node)
        self.reporter = Reporter(folder, tenure)
        self._deadlines = Deadlines(timeouts_of(tenure.plan), self.fleet.tasks, self.fleet.clock.now())
        self._verdict = self._deadlines.observe(self.fleet.clock.now(), [])
        self._last_whole: tuple[Sequence[Heartbeat], frozenset[tuple[int, int]]] = (), frozenset()
        self.over = False
        self._trained_past = NONE  # the last checkpoint with a step after it: not one taken on a crash or a signal
        self._reported: Diagnosis | None = None  # under `via: none`

    def run(self) -> Diagnosis | None:
        """Watch until there is a reason to end, save what can be saved, and return the reason; None for success."""
        while True:
            ranks = self.fleet.poll()
            if (safe := rescue.safe_position(ranks)) < max((rank.position for rank in ranks), default=NONE):
                self._trained_past = safe
            if self._succeeded():
                return self._finish(None)
            if planned := self._interruption():
                return self._finish(self._stop_in_good_order(planned))
            if self._crashed():
                if (diagnosis := self._investigate()) is None:
                    continue
                diagnosis = unless_the_disk_was_full(diagnosis, self._tenure.reserve.full)
                if self._job.recovery.via != "none" or self._step.poll() is not None:
                    return self._finish(self._stop_after_fault(diagnosis))
                self._report_only(diagnosis)
            elif diagnosis := self._look_for_hang(ranks):
                return self._finish(self._stop_after_fault(diagnosis))
            self.reporter.update(self.fleet.clock.now(), self.fleet.ranks, self._verdict)
            self.fleet.rest(_PASS_SECONDS)

    def end_processes(self, *, or_until_signalled: bool = False) -> bool:
        """False if they won't go. Once SLURM is ending the job, it ends them too, and our own seconds are counted."""

        def cut_short() -> bool:
            return or_until_signalled and self._tenure.being_ended

        if cut_short():
            return True
        self.fleet.order(end=True)
        patience = self.fleet.orders.grace_seconds + _END_SECONDS
        gone = self.fleet.wait_until(lambda: self._step.poll() is not None or cut_short(), patience)
        if cut_short():
            return True
        self.over = True
        if not gone:
            self._step.kill()
        if not self.fleet.all_ended() or any(rank.worker_lost for rank in self.fleet.ranks):
            sweep(self._launch.run_key, up_to_attempt=self._launch.attempt)
        return gone

    def _succeeded(self) -> bool:
        # Many programs exit with 0 when they are told to stop.
        told_to_stop = any(rank.terminated or rank.stop_seen for rank in self.fleet.ranks)
        return not told_to_stop and all(code == 0 for code in self.fleet.exit_codes())

    def _interruption(self) -> Diagnosis | None:
        ranks = self.fleet.ranks
        return self._tenure.interruption(
            saves=any(rank.cooperates or rank.saves for rank in ranks),
            workers_signalled=any(rank.terminated for rank in ranks),
        )

    def _crashed(self) -> bool:
        if self._step.poll() is not None:
            return True
        return not self._reported and any(rank.exit_code or rank.worker_lost for rank in self.fleet.ranks)

    def _look_for_hang(self, ranks: Sequence[Heartbeat]) -> Diagnosis | None:
        now = self.fleet.clock.now()
        self._verdict = verdict = self._deadlines.observe(now, ranks, readable=self.fleet.readable)
        if not any(rank.handling or has_left(rank) for rank in ranks):
            self._last_whole = ranks, self._deadlines.worked_since(now - _RECENT_WORK_SECONDS)
        if verdict.roll_call:
            self.fleet.order(roll_call=verdict.roll_call)
        if self._reported and self._reported.hung and verdict.stalled_seconds == 0:
            self._reported = None
            self._tenure.say("recovered")
        if not verdict.hung or self._reported:
            return None
        lingering = any(rank.activity is Activity.EXITING for rank in ranks)
        if lingering and not self.fleet.orders.end_children and self._job.recovery.via != "none":
            self._tenure.say("note", text="The program reached its end, but its child processes would not. Ended them.")
            self.fleet.order(end_children=True)
            self._deadlines.forgive(now)
            return None
        diagnosis = diagnose_hang(self._scene(self.fleet.nodes_of(verdict.silent_tasks)), _describe(verdict))
        if self._job.recovery.via == "none":
            self._report_only(diagnosis)
            return None
        return diagnosis

    def _investigate(self) -> Diagnosis | None:
        """None if, once the last heartbeats are in, it turns out not to be a crash."""
        fleet, reserve = self.fleet, self._tenure.reserve
        reserve.check()
        fleet.order(roll_call=fleet.orders.roll_call + 1)
        status = self._step.poll()
        if status is None:
            fleet.wait_until(lambda: not fleet.unanswered() or self._step.poll() is not None, _ANSWER_SECONDS)
        else:
            fleet.wait_until(fleet.all_ended, _LAST_WORD_SECONDS if status == 0 and not reserve.full else 0.5)
        deadline = fleet.clock.now() + _ANSWER_SECONDS
        while not (self._succeeded() or self._interruption()):
            scene = self._scene(fleet.unanswered())
            if diagnosis := diagnose_crash(scene):
                return diagnosis
            if fleet.all_ended() or self._step.poll() is not None or fleet.clock.now() > deadline:
                # What killed the workers may be about to reach us too.
                if not fleet.all_ended() and fleet.wait_until(lambda: self._tenure.signalled, 1):
                    break
                scene = self._scene(fleet.unanswered())
                before, working = self._last_whole
                return diagnose_crash(scene) or diagnose_victims(replace(scene, working=working), before)
            fleet.rest(_PASS_SECONDS)
            fleet.poll()
        return None

    def _scene(self, silent: dict[int, str]) -> Evidence:
        ranks = self.fleet.ranks
        marks = {rank.task: rank.log_mark for rank in sorted(ranks, key=lambda rank: -rank.log_mark)}
        share = max(4096, min(TAIL_BYTES, _LOG_BUDGET_BYTES // self.fleet.tasks))
        logs = {
            task: read_log(self._folder.log(task), self._signatures, mark=mark, most_bytes=share)
            for task, mark in sorted(marks.items())
        }
        return Evidence(ranks, logs, read_log(self._folder.workers_log, self._signatures), silent=silent)

    def _record(self, diagnosis: Diagnosis) -> None:
        with contextlib.suppress(OSError):  # on a full disk the job must still be ended
            write_heartbeats(self._folder.snapshot, self.fleet.ranks)
            self._tenure.say("diagnosed", diagnosis=diagnosis)

    def _report_only(self, diagnosis: Diagnosis) -> None:
        self._reported = diagnosis
        self._record(diagnosis)

    def _stop_after_fault(self, diagnosis: Diagnosis) -> Diagnosis:
        safe_before = rescue.safe_position(self.fleet.ranks) if diagnosis.hung else self._trained_past
        self._record(diagnosis)
        self._account(safe_before, rescue.rescue(self.fleet, self._time_to_save()))
        if all(rank.cooperates for rank in self.fleet.ranks):  # it has saved all that it can
            self.fleet.order(grace_seconds=0.1)
        return diagnosis

    def _stop_in_good_order(self, planned: Diagnosis) -> Diagnosis | None:
        safe_before = self._trained_past
        self._record(planned)
        obstacle = rescue.save_before_stop(self.fleet, self._time_to_save(), self._deadlines.longest_step)
        self._account(safe_before, obstacle)
        if not any(rank.cooperates for rank in self.fleet.ranks):
            self.fleet.order(grace_seconds=self._time_for_own_handler(planned.cause))
        return None if self._succeeded() else planned

    def _time_for_own_handler(self, cause: Cause) -> float:
        """A program that we can't ask to save may do so on SIGTERM."""
        if cause is Cause.CANCELLED:
            return _CANCEL_GRACE_SECONDS
        return _KILL_WAIT_SECONDS if self._tenure.being_ended else max(1.0, self._time_to_save())

    def _time_to_save(self) -> float:
        if self._tenure.being_ended:
            return _SIGNALLED_SECONDS
        left = self._tenure.seconds_left()
        return max(0.0, min(self._job.checkpoint.timeout, left - min(HANDOVER_SECONDS, left / 2)))

    def _account(self, safe_before: int, obstacle: str) -> None:
        still_saving = self._tenure.signalled and any(rank.saving for rank in self.fleet.ranks)
        if not still_saving and (text := rescue.account(self.fleet.ranks, safe_before, obstacle)):
            with contextlib.suppress(OSError):
                self._tenure.say("rescue", text=text)

    def _finish(self, diagnosis: Diagnosis | None) -> Diagnosis | None:
        if diagnosis and diagnosis.cause is Cause.KILLED:
            diagnosis = self._tenure.logged_ending() or diagnosis
        self.reporter.update(self.fleet.clock.now(), self.fleet.ranks, self._verdict, last=True)
        return diagnosis

    def linger(self) -> None:
        """SLURM is ending the job. Were we to exit, it would kill at once a program that is still saving."""
        self.fleet.wait_until(
            lambda: not any(r.saving and r.live for r in self.fleet.ranks), self._job.checkpoint.timeout
        )


def _describe(verdict: Verdict) -> str:
    limit = f"{verdict.limit.name} is {format_duration(verdict.limit.seconds)}"
    stalled, quiet = format_duration(verdict.stalled_seconds), format_duration(verdict.quiet_seconds)
    if verdict.quiet_seconds <= verdict.limit.seconds:
        return f"no step for {stalled}, though there was work; {limit}"
    return f"no step for {stalled}, and no work for {quiet}; {limit}"
