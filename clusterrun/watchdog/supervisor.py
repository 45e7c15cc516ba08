"""The batch step: take the run over, then start attempts until it ends or moves to another allocation."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from clusterrun.backends.slurm.commands import SlurmError
from clusterrun.backends.slurm.job_log import ending, last_ending
from clusterrun.backends.slurm.queue import SlurmQueue
from clusterrun.records.attempt import Cause, Decision, Diagnosis, Outcome, Route, State
from clusterrun.rules.progress import measure
from clusterrun.rules.recovery import MEMORY, Situation, decide
from clusterrun.runs import usage
from clusterrun.runs.abandoned import abandoned_outcome
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.live.orders import Orders, write_launch, write_orders
from clusterrun.runs.plans import rules_of
from clusterrun.watchdog import launching
from clusterrun.watchdog.attempt import LiveAttempt
from clusterrun.watchdog.handover import hand_over
from clusterrun.watchdog.ports import reserved_port
from clusterrun.watchdog.resume_glob import Checkpoint
from clusterrun.watchdog.staging import stage
from clusterrun.watchdog.tenure import Superseded, Tenure
from clusterrun.watchdog.workers import Workers

_CONTINUES_ELSEWHERE = 75  # not 0, or a job that depends on this one would start too early
_STRAGGLER_SILENCE_SECONDS = 3
_STRAGGLER_SECONDS = 90


class Supervisor:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure, self._journal, self._plan = tenure, tenure.journal, tenure.plan
        self._run, self._job = tenure.journal.run, tenure.plan.job
        self._rules = rules_of(tenure.plan)

    def run(self) -> int:
        """The job's exit status."""
        try:
            if not self._take_over():
                return 0
            self._tenure.ask_scheduler()
            self._fence_stragglers()
            self._work()
        except Superseded:
            return 1
        self._tenure.reserve.release()
        status = self._journal.status()
        if status.state.final:
            self._run.environment.unlink(missing_ok=True)
        if status.state is State.CANCELLED and not self._plan.local and not self._tenure.signalled:
            with contextlib.suppress(SlurmError):  # so that SLURM's records say so too
                SlurmQueue().cancel(self._tenure.allocation.job_id)
        return {State.COMPLETED: 0, State.FAILED: 1, State.CANCELLED: 1}.get(status.state, _CONTINUES_ELSEWHERE)

    def _take_over(self) -> bool:
        """False where this job has no business running: the run has ended, or belongs to another job."""
        allocation = self._tenure.allocation
        with self._journal.locked():
            status = self._journal.status()
            if status.state.final:
                return False
            if status.submitting and allocation.job_id not in status.job_ids:
                self._journal.append("submitted", job_id=allocation.job_id)
            elif allocation.job_id != status.job_id:
                return False
            before = last_ending(status)
            self._journal.append(
                "allocated", job_id=allocation.job_id, restarts=allocation.restarts, log_offset=self._tenure.log_offset
            )
            cancelled = status.cancel_requested or (before and before.cause is Cause.CANCELLED)
            if attempt := status.open_attempt:
                # Only a node's death takes the supervisor without a line in the log.
                why = before or attempt.diagnosis or ending(Cause.NODE_FAILURE, confirmed=False)
                why = ending(Cause.CANCELLED) if cancelled else why
                self._conclude(why, abandoned_outcome(status, attempt, why.cause), None, serves=False)
            elif cancelled:
                self._tenure.say("finished", state=State.CANCELLED, reason="cancelled during a recovery")
            return not self._journal.status().state.final

    def _fence_stragglers(self) -> None:
        """On a node that SLURM has lost, the last attempt's processes run on. They still read their orders."""
        attempts = self._journal.status().attempts
        if not attempts:
            return
        fleet = Workers(self._run.attempt(attempts[-1].number), attempts[-1].nodes, tasks_per_node=1)
        fleet.order(end=True)
        give_up = fleet.clock.now() + _STRAGGLER_SECONDS

        def ticks() -> dict[int, int]:
            return {rank.task: rank.tick for rank in fleet.ranks if not rank.ended and not rank.worker_lost}

        fleet.poll()
        while (before := ticks()) and fleet.clock.now() < give_up and not self._tenure.signalled:
            if not fleet.wait_until(lambda: ticks() != before, _STRAGGLER_SILENCE_SECONDS):
                return

    def _work(self) -> None:
        obstacle = stage(self._tenure, self._journal.status())
        worked_here = False
        while not (obstacle := obstacle or self._tenure.interruption()):
            if self._attempt().routes != (Route.RELAUNCH,):
                return
            worked_here = True
        self._leave_between_attempts(obstacle, worked_here=worked_here)

    def _leave_between_attempts(self, why: Diagnosis, *, worked_here: bool) -> None:
        situation = Situation(why, Outcome(further=True), self._journal.status().batch, allocation_serves=False)
        routes = decide(situation, self._rules).routes
        if why.cause is Cause.CANCELLED:
            self._tenure.say("finished", state=State.CANCELLED, reason=why.summary)
        elif not routes or why.cause in MEMORY or (why.cause is Cause.TIME_LIMIT and not worked_here):
            self._tenure.say("finished", state=State.FAILED, reason="\n".join([why.summary, *why.evidence]))
        else:
            hand_over(self._tenure, routes)

    def _attempt(self) -> Decision:
        status, allocation = self._journal.status(), self._tenure.allocation
        number = len(status.attempts) + 1
        folder, found = self._run.attempt(number), self._checkpoints(status)
        checkpoint = found[-1] if found else None
        with reserved_port() as port:
            launch = launching.launch_for(
                self._plan,
                self._run,
                attempt=number,
                batch=status.batch,
                nodes=allocation.nodes,
                port=port,
                checkpoint=checkpoint,
            )
            folder.create()
            self._tenure.reserve.renew()
            write_launch(folder.launch, launch)
            write_orders(folder.orders, Orders())  # NFS would remember for a minute that there was no such file
            self._tenure.say(
                "attempt_started",
                number=number,
                batch=status.batch,
                nodes=allocation.nodes,
                checkpoint=str(checkpoint.path) if checkpoint else "",
            )
            live = LiveAttempt(self._tenure, folder, launch, allocation.start_workers(folder))
            try:
                diagnosis = live.run()
                gone = live.end_processes(or_until_signalled=True)
                outcome = self._measure(live, status, diagnosis, checkpoint)
                outcome = replace(outcome, survivors=outcome.survivors or int(not gone))
                decision = self._conclude(diagnosis, outcome, checkpoint, serves=self._allocation_serves(outcome))
                if decision.routes and decision.routes != (Route.RELAUNCH,):
                    hand_over(self._tenure, decision.routes)
                if not live.over:
                    live.linger()
                return decision
            finally:
                if not live.over:
                    live.end_processes()

    def _measure(
        self, live: LiveAttempt, status: RunStatus, diagnosis: Diagnosis | None, checkpoint: Checkpoint | None
    ) -> Outcome:
        now, found = live.fleet.clock.now(), self._checkpoints(status)
        return measure(
            live.fleet.ranks,
            status.attempts,
            diagnosis.cause if diagnosis else None,
            new_checkpoint=bool(found and found[-1] != checkpoint) if self._job.resume else None,
            seconds=now,
            startup_seconds=live.reporter.first_step_at or 0.0,
            unsaved_seconds=live.reporter.unsaved_seconds(now),
        )

    def _allocation_serves(self, outcome: Outcome) -> bool:
        needed = self._tenure.margin(saves=True) + 2 * outcome.startup_seconds
        return not self._tenure.signalled and self._tenure.seconds_left() > needed

    def _conclude(
        self, diagnosis: Diagnosis | None, outcome: Outcome, checkpoint: Checkpoint | None, *, serves: bool
    ) -> Decision:
        with self._tenure.owning() as status:
            attempt = status.attempts[-1]
            if diagnosis is None:
                decision = Decision(None, "")
            else:
                situation = Situation(
                    diagnosis,
                    outcome,
                    status.batch,
                    earlier=status.attempts[status.attempts_before_resume : -1],
                    allocation_serves=serves,
                    checkpoint=checkpoint.identity if checkpoint else "",
                    has_older_checkpoint=any(
                        checkpoint and c.path != checkpoint.path for c in self._checkpoints(status)
                    ),
                )
                decision = decide(situation, self._rules)
            self._tenure.say(
                "attempt_ended", number=attempt.number, diagnosis=diagnosis, outcome=outcome, decision=decision
            )
        summary = usage.Summary(
            status.id,
            self._plan.site.partition_name or os.environ.get("SLURM_JOB_PARTITION"),
            nodes=attempt.nodes,
            blamed_nodes=decision.exclude,
            gpus=status.gpus,
            seconds=outcome.seconds,
            lost_seconds=outcome.lost_seconds,
            hung=bool(diagnosis and diagnosis.hung),
            cause=diagnosis.cause.value if diagnosis else None,
            action=decision.action.value if decision.action else None,
        )
        usage.record_attempt(self._plan.site.usage_dir, summary)
        return decision

    def _checkpoints(self, status: RunStatus) -> list[Checkpoint]:
        return launching.checkpoints_of(self._job, self._run, status.bad_checkpoints)
