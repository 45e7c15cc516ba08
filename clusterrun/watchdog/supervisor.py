"""The supervisor's loop.

One supervisor runs in each allocation of a run. It claims the run, and from then on does what the run's state in the
journal calls for: run `before`, start an attempt, watch it to its end, run `after`, or hand the run over to a new
allocation. It keeps no state of its own that matters, so a supervisor that is restarted at any point takes up where the
journal stands.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from clusterrun.backends.errors import SchedulerError, with_second_try
from clusterrun.backends.submission import holders_ending
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Complete, Decision, Route
from clusterrun.records.phase import PhaseName
from clusterrun.records.state import State
from clusterrun.rules import lifecycle
from clusterrun.rules.checks.start import must_resume
from clusterrun.rules.diagnosis.slurm_log import job_ending
from clusterrun.rules.lifecycle import Claim, LifeState
from clusterrun.rules.recovery import Situation, decide
from clusterrun.runs.abandoned import abandoned_outcome, order_to_end
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.live.orders import Orders, read_launch, write_launch, write_orders
from clusterrun.runs.plans import recovery_policy
from clusterrun.runs.resume_glob import FoundCheckpoint
from clusterrun.spec.plan import Plan
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt import launching
from clusterrun.watchdog.attempt.ignored_checkpoint import last_saved
from clusterrun.watchdog.attempt.ports import reserved_port
from clusterrun.watchdog.attempt.watching import LiveAttempt
from clusterrun.watchdog.handover import Handover
from clusterrun.watchdog.node_checking import check_nodes
from clusterrun.watchdog.owned_journal import OwnedJournal, RunLost
from clusterrun.watchdog.phases import run_phase
from clusterrun.watchdog.preparation import fence_stragglers, stage

_EXIT_STATUSES = {State.COMPLETED: 0, State.FAILED: 1, State.CANCELLED: 1}


class Supervisor:
    def __init__(self, plan: Plan, journal: OwnedJournal, watch: AllocationWatch) -> None:
        self._plan = plan
        self._policy = recovery_policy(plan)
        self._journal = journal
        self._watch = watch
        self._allocation = watch.allocation
        self._attempt: LiveAttempt | None = None

    def run(self) -> int:
        """The job's exit status."""
        try:
            if not self._claim_the_run():
                return 0
            status = self._follow_the_state()
        except RunLost:
            if self._attempt:
                self._attempt.ending.end_processes_of_lost_run()
            return 1
        if self._attempt:
            self._attempt.ending.let_saves_finish()
        self._journal.disk_reserve.release()
        # The user's own job is not ours to end: it may be a shell, or a script with more to do.
        if status.state is State.CANCELLED and not self._watch.signalled and not status.in_own_job:
            with contextlib.suppress(SchedulerError):
                with_second_try(self._allocation.cancel)
        return _EXIT_STATUSES.get(status.state, lifecycle.CONTINUES_ELSEWHERE)

    def _follow_the_state(self) -> RunStatus:
        """Returns once the run has ended, or is back in the queue."""
        while True:
            status = self._journal.status()
            match status.life.state:
                case LifeState.ALLOCATED if status.life.trained:
                    self._run_after(status)
                case LifeState.ALLOCATED:
                    self._start_attempt(status)
                case LifeState.TRAINING | LifeState.DIAGNOSED:
                    self._take_over_attempt(status)
                case LifeState.LEAVING:
                    decision = status.attempts[-1].decision
                    assert decision
                    Handover(self._journal, self._watch).run(decision.routes)
                case LifeState.SUBMITTING:  # the last supervisor was killed in the middle of a resubmission
                    routes = [route for route in (Route.RESUBMIT, Route.REQUEUE) if route in self._policy.routes]
                    Handover(self._journal, self._watch).run(routes)
                case _:
                    return status

    def _claim_the_run(self) -> bool:
        """False where this job has no business running: the run has ended, or belongs to another job."""
        allocation = self._allocation
        with self._journal.locked() as status:
            match lifecycle.claim(status.life, allocation.job_id, allocation.restarts):
                case Claim.NONE:
                    return False
                case Claim.RETURN:
                    assert status.life.holder
                    self._watch.log_offset = status.life.holder.log_offset
                    return True
                case Claim.ADOPT:
                    self._journal.record(events.Submitted(allocation.job_id))
            self._close_last_allocation(self._journal.status())
            if not self._journal.status().life.is_over:
                self._journal.record(events.Allocated(allocation.job_id, allocation.restarts, self._watch.log_offset))
            if status.in_own_job:
                self._readmit_nodes(status)
            return True

    def _readmit_nodes(self, status: RunStatus) -> None:
        """The user's own job gets its nodes with no say of ours, and the run must not claim to avoid one of them."""
        for node in status.excluded_nodes:
            if node in self._allocation.nodes:
                text = f"The job has {node} again. To keep away from it, add `#SBATCH --exclude={node}`."
                self._journal.record(events.Note(text, node))

    def _close_last_allocation(self, status: RunStatus) -> None:
        """Record what its supervisor did not live to: the end of its attempt, or a cancellation."""
        logged = holders_ending(status)
        cancelled = lifecycle.cancellation(status.life, logged)
        if status.open_attempt:
            why = cancelled or logged or status.open_attempt.diagnosis or _unseen_ending(status)
            order_to_end(status, grace_seconds=1)
            self._conclude(why, abandoned_outcome(status, why.cause) or Outcome(), None, allocation_serves=False)
        elif cancelled:
            self._journal.record(lifecycle.end_run(status.life, cancelled))

    def _prepare(self, status: RunStatus) -> Diagnosis | None:
        """Do what an allocation needs once, unless that is done. Returns what keeps the run from going on in it."""
        obstacle = self._watch.interruption()
        if obstacle or status.life.attempts_with_holder:
            return obstacle
        fence_stragglers(status, self._watch)
        return (
            check_nodes(self._plan, self._journal, self._watch)
            or run_phase(PhaseName.BEFORE, self._plan, self._journal, self._watch)  # `stage` may copy what it makes
            or stage(self._plan, status, self._watch)
            or self._watch.interruption()
        )

    def _run_after(self, status: RunStatus) -> None:
        obstacle = self._prepare(status) or run_phase(PhaseName.AFTER, self._plan, self._journal, self._watch)
        if obstacle:
            self._give_up_allocation(obstacle)
        else:
            self._journal.record(lifecycle.complete_run())

    def _start_attempt(self, status: RunStatus) -> None:
        """Run one attempt to its end, unless something keeps it from starting."""
        if obstacle := self._prepare(status):
            self._give_up_allocation(obstacle)
            return

        number = len(status.attempts) + 1
        folder = self._journal.run.attempt(number)
        checkpoint = next(reversed(self._checkpoints(status)), None)
        with reserved_port() as port:
            launch = launching.launch_for(
                self._plan,
                self._journal.run,
                run_id=status.id,
                attempt=number,
                batch=status.batch,
                nodes=self._allocation.nodes,
                address=self._allocation.master_address(self._plan.site.master_addr),
                port=port,
                checkpoint=checkpoint,
                resumed_after=status.attempts_before_resume,
                holds_saves=must_resume(status.attempts[status.attempts_before_resume :]),
                last_saved=last_saved(status.attempts),
            )
            folder.create()
            self._journal.disk_reserve.renew()
            write_launch(folder.launch, launch)
            write_orders(folder.orders, Orders())  # NFS would remember for a minute that there was no such file
            with self._journal.locked() as status:
                if lifecycle.cancellation(status.life):
                    return  # it came just now; the next turn of the loop ends the run
                path = str(checkpoint.path) if checkpoint else ""
                self._journal.record(events.AttemptStarted(number, status.batch, self._allocation.nodes, path))
            tasks = self._allocation.start_workers(folder)
            self._attempt = LiveAttempt(self._plan, self._journal, self._watch, launch, tasks)
            self._finish_attempt(self._attempt, self._attempt.watch(), checkpoint)

    def _take_over_attempt(self, status: RunStatus) -> None:
        """The last supervisor of this allocation died during this attempt, whose processes may still run."""
        attempt = status.attempts[-1]
        folder = self._journal.run.attempt(attempt.number)
        tasks = self._allocation.left_running(folder.workers_log)
        self._attempt = LiveAttempt(self._plan, self._journal, self._watch, read_launch(folder.launch), tasks)
        diagnosis = self._attempt.take_over(attempt)
        checkpoint = next((each for each in self._checkpoints(status) if str(each.path) == attempt.checkpoint), None)
        self._finish_attempt(self._attempt, diagnosis, checkpoint, taken_over=True)

    def _finish_attempt(
        self,
        attempt: LiveAttempt,
        diagnosis: Diagnosis | None,
        checkpoint: FoundCheckpoint | None,
        *,
        taken_over: bool = False,
    ) -> None:
        """`checkpoint` is what the attempt was told to resume from."""
        all_gone = attempt.ending.end_processes()
        diagnosis = attempt.unless_diverged(diagnosis)
        status = self._journal.status()
        new_checkpoint: bool | None = next(reversed(self._checkpoints(status)), checkpoint) != checkpoint
        # After a takeover, nobody knows what that checkpoint's file was like before, and so whether it was rewritten.
        if not self._plan.job.resume or (taken_over and not new_checkpoint):
            new_checkpoint = None
        outcome = attempt.outcome(status.attempts[:-1], diagnosis, new_checkpoint=new_checkpoint)
        if not all_gone:
            outcome = replace(outcome, survivors=max(1, outcome.survivors))

        # On a node that is cut off, a job that has been cancelled gets no signal. Only the controller knows.
        may_not_know = diagnosis and not diagnosis.cause.traits.routine and not self._watch.signalled
        state = self._watch.ask_scheduler() if may_not_know else None
        if diagnosis and diagnosis.cause is not Cause.CANCELLED:
            diagnosis = lifecycle.cancellation(self._journal.life(), self._watch.schedulers_word(state)) or diagnosis
        is_ending = self._watch.signalled or bool(state and state.ending)
        has_time = self._watch.seconds_left() > self._watch.margin(saves=True) + 2 * outcome.startup_seconds
        self._conclude(diagnosis, outcome, checkpoint, allocation_serves=has_time and not is_ending)

    def _conclude(
        self,
        diagnosis: Diagnosis | None,
        outcome: Outcome,
        checkpoint: FoundCheckpoint | None,
        *,
        allocation_serves: bool,
    ) -> None:
        """Decide what follows the open attempt, and journal that."""
        with self._journal.locked() as status:
            decision: Decision = Complete()
            if diagnosis:
                others = [each for each in self._checkpoints(status) if checkpoint and each.path != checkpoint.path]
                situation = Situation(
                    diagnosis,
                    outcome,
                    status.batch,
                    earlier=status.attempts[status.attempts_before_resume : -1],
                    allocation_serves=allocation_serves,
                    checkpoint=checkpoint.identity if checkpoint else "",
                    has_older_checkpoint=bool(others),
                    shrink_effect=status.attempts[-1].shrink_effect,
                    start=status.attempts[-1].start,
                    checkpoint_path=status.attempts[-1].checkpoint,
                )
                decision = decide(situation, self._policy)
            has_after = bool(self._plan.job.after)
            self._journal.record(lifecycle.end_attempt(status.life, diagnosis, outcome, decision, has_after=has_after))

    def _give_up_allocation(self, obstacle: Diagnosis) -> None:
        with self._journal.locked() as status:
            situation = Situation(obstacle, Outcome(further=True), status.batch, allocation_serves=False)
            routes = decide(situation, self._policy).routes
            if not (routes and lifecycle.can_outlast(status.life, obstacle, in_own_job=status.in_own_job)):
                self._journal.record(lifecycle.end_run(status.life, obstacle))
                return
        Handover(self._journal, self._watch).run(routes)

    def _checkpoints(self, status: RunStatus) -> list[FoundCheckpoint]:
        return launching.checkpoints_of(self._plan.job, self._journal.run, status.bad_checkpoints)


def _unseen_ending(status: RunStatus) -> Diagnosis:
    """For an allocation that ended with no word from SLURM or from its supervisor."""
    if status.in_own_job:  # SLURM kills the supervisor as soon as the user's script has died of SIGTERM
        return job_ending(Cause.REQUEUED, confirmed=False)
    return job_ending(Cause.NODE_FAILURE, confirmed=False)  # nothing else takes the supervisor without a line
