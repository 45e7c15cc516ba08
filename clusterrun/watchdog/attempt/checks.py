"""Holds a live attempt against what the job assumes of it, and journals what is found.

A restart is assumed to resume, and a shrink to reach the program. Neither is said until it has been seen. The rules
are in `rules/checks/`. Where one finds that going on would waste the allocation or change the experiment, it gives a
diagnosis, and the attempt is ended for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Stop
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import Observations, ShrinkEffect, Start
from clusterrun.rules.checks.shrink import judge_cut, judge_shrink, unchecked_shrink
from clusterrun.rules.checks.start import judge_start, must_resume, start_is_over
from clusterrun.rules.checks.training import losing_batches, split_world, unused_ranks
from clusterrun.rules.checks.wording import checkpoint_of, describe_cut, describe_shrink, describe_start, resume_lines
from clusterrun.rules.cutting import batch_in_force
from clusterrun.rules.observing import observe
from clusterrun.rules.progress import highest
from clusterrun.rules.recovery import Situation, decide
from clusterrun.runs.code.store import overwritten_files
from clusterrun.runs.plans import recovery_policy
from clusterrun.spec.plan import Plan
from clusterrun.spec.shell.placeholders import option_with
from clusterrun.watchdog.attempt.ignored_checkpoint import discard_copies, last_saved, put_back
from clusterrun.watchdog.attempt.launching import workdir
from clusterrun.watchdog.attempt.workers import Workers
from clusterrun.watchdog.owned_journal import OwnedJournal

_EVERY_SECONDS = 0.5
_NO_SHRINK = "It is left running, as it can't be shrunk:"


class Checks:
    def __init__(self, plan: Plan, journal: OwnedJournal, workers: Workers) -> None:
        self._plan = plan
        self._job = plan.job
        self._journal = journal
        self._workers = workers
        status = journal.status()
        *self._earlier, self._attempt = status.attempts
        self._since_resume = self._earlier[status.attempts_before_resume :]
        self._shrunk_from = unchecked_shrink(self._earlier, self._attempt.batch)
        self._batch = self._attempt.batch  # as the attempt was given it
        self._due_at = 0.0
        self._told = set(self._attempt.notes)
        # An earlier supervisor of this attempt may have found these already.
        self.start = self._attempt.start
        self._start_judged = self.start != Start()
        self._shrink_effect = self._attempt.shrink_effect

    def while_running(self) -> Diagnosis | None:
        """Why the attempt must not go on, if it must not. Under `via: none` that is only told."""
        now = self._workers.clock.now()
        if now < self._due_at:
            return None
        self._due_at = now + _EVERY_SECONDS
        ranks = self._workers.ranks
        found = self._look(ranks, ended=False) or self._lost_batches(ranks)
        if found and self._job.recovery.via == "none":
            self._tell(f"It would be stopped, but recovery.via is none: {found.stop_reason or found.summary}.")
            return None
        return found

    def at_the_end(self, diagnosis: Diagnosis | None) -> Diagnosis | None:
        """The attempt's diagnosis, in the light of what its last heartbeats show."""
        self._tell_of_overwritten_files()
        ranks = self._workers.ranks
        found = self._look(ranks, ended=True)
        if found is None:
            return diagnosis
        if diagnosis is None:  # what has finished is left so, unless it was never one training
            return split_world(ranks, self._job.world_size) if self._job.recovery.via != "none" else None
        if diagnosis.stop_reason or diagnosis.cause.traits.why_stop:
            return diagnosis
        return replace(diagnosis, stop_reason=found.stop_reason, advice=found.advice)

    def _look(self, ranks: Sequence[Heartbeat], *, ended: bool) -> Diagnosis | None:
        seen = observe(ranks)
        if remark := unused_ranks(ranks, self._job.world_size):
            self._tell(remark)
        wasted_start = self._check_start(ranks, seen, ended=ended)
        failed_shrink = self._check_shrink(seen, ended=ended)
        return split_world(ranks, self._job.world_size) or wasted_start or failed_shrink

    # The start

    def _check_start(self, ranks: Sequence[Heartbeat], seen: Observations, *, ended: bool) -> Diagnosis | None:
        has_trained = any(rank.steps for rank in ranks)
        if not (start_is_over(ranks) or ended):
            return None
        start = judge_start(seen, highest(rank.resumed_position for rank in ranks), self._earlier)
        if start.started_over and not has_trained:
            start = Start()  # it may have been about to load one
        # A first verdict stands, since a later stage's start is not the attempt's. But that the program's checkpoint
        # was another run's may show only when it is written over.
        if start != self.start and (not self._start_judged or (start.foreign and not self.start.foreign)):
            text = describe_start(self._attempt.number, start, *self._ignored_checkpoint())
            if not self._journal.remark(events.StartJudged(start, text)):
                return None
            self.start = start
        self._start_judged = True

        folder = self._journal.run.attempt(self._attempt.number)
        if self.start.started_over and must_resume(self._since_resume):
            for sentence in put_back(folder):
                self._tell(sentence)
            ignored, remedy = self._ignored_checkpoint()
            return Diagnosis(
                Cause.ERROR,
                "the program started over from nothing after a time limit",
                evidence=(f"it ignored the checkpoint {ignored}",) if ignored else (),
                stop_reason="the program starts over in each allocation, so it can never finish",
                advice=remedy if ignored else "Have the program save and load checkpoints, or raise resources.time.",
            )
        if not (ended or self._workers.orders.saves_allowed):
            self._workers.order(saves_allowed=True)
            discard_copies(folder)
        return None

    def _ignored_checkpoint(self) -> tuple[str, str]:
        """The run's latest checkpoint, and how to make the program take it. Empty where none is known."""
        if self._attempt.checkpoint:
            return self._attempt.checkpoint, "Check that resume.args has the program's own option for a checkpoint."
        saved = last_saved(self._earlier)
        if saved is None:
            return "", ""
        folders = PurePosixPath(workdir(self._job).resolve()), PurePosixPath(self._journal.run.path)
        checkpoint = checkpoint_of(saved, *folders)
        if self._job.resume:
            return str(checkpoint), f"resume.glob, {self._job.resume.glob}, does not match it."
        return str(checkpoint), resume_lines(checkpoint, *folders)

    # The batch

    def _check_shrink(self, seen: Observations, *, ended: bool) -> Diagnosis | None:
        before = self._shrunk_from
        if before is None:
            return None
        size_option = option_with(self._job.command, self._job.env, "batch_size")
        accumulation_option = option_with(self._job.command, self._job.env, "accumulation")
        batch = batch_in_force(self._batch, seen)
        if batch.parts > before.batch.parts:
            return self._check_cut(batch, seen, size_option if batch != self._batch else "", ended=ended)
        if self._shrink_effect is None:
            effect = judge_shrink(before, self._attempt.batch, seen, ended=ended)
            if effect is None:
                return None
            text = describe_shrink(effect, size_option, accumulation_option)
            if not self._journal.remark(events.ShrinkJudged(effect, self._batch_in_force(effect), text)):
                return None
            self._shrink_effect = effect

        effect = self._shrink_effect
        if not effect.size_took and not self._was_a_harmless_guess(effect):
            return Diagnosis(
                Cause.ERROR,
                "the smaller batch never reached the program",
                evidence=(effect.seen,),
                stop_reason=f"the smaller size never reached the program: {size_option} had no effect",
                advice="Put {batch_size} in the option that sets the program's batch. With dynamic batching that is "
                "its budget, such as --max_batch_length_train or --max-duration, and batch.size is that budget too.",
            )
        if effect.size_took and effect.effective_changed and not self._job.batch.allow_effective_change:
            what = f"{accumulation_option} had no effect" if effect.accumulation_ignored else "the shrink changed it"
            return Diagnosis(
                Cause.ERROR,
                "the effective batch changed",
                evidence=(effect.seen,),
                stop_reason=f"the effective batch must stay (batch.allow_effective_change is false), but {what}",
                advice="Put {accumulation} in the program's option for gradient accumulation.",
            )
        return None

    def _check_cut(self, batch: Batch, seen: Observations, ineffective_option: str, *, ended: bool) -> Diagnosis | None:
        assert self._shrunk_from
        if self._shrink_effect is None:
            effect = judge_cut(self._shrunk_from, batch, seen)
            if effect is None or (effect.size_took and not ended and not start_is_over(self._workers.ranks)):
                return None
            text = describe_cut(effect, batch.parts, ineffective_option)
            in_force = batch if effect.size_took else self._shrunk_from.batch
            if not self._journal.remark(events.ShrinkJudged(effect, in_force, text)):
                return None
            self._shrink_effect = effect
        effect = self._shrink_effect
        if effect.size_took or self._was_a_harmless_guess(effect):
            return None
        return Diagnosis(
            Cause.ERROR, "the batches could not be cut", stop_reason=f"its batches can't be cut, as {effect.seen}"
        )

    def _was_a_harmless_guess(self, effect: ShrinkEffect) -> bool:
        """A shrink on mere suspicion that changed nothing leaves a healthy job, which is no reason to stop it."""
        assert self._shrunk_from
        return self._shrunk_from.cause is Cause.HANG and not effect.effective_changed

    def _batch_in_force(self, effect: ShrinkEffect) -> Batch:
        """What the run goes on with. After a stop that is the shrunk batch, for a `resume` with a corrected command."""
        assert self._shrunk_from
        before = self._shrunk_from.batch
        if not effect.size_took and self._was_a_harmless_guess(effect):
            return before
        if effect.accumulation_ignored and self._job.batch.allow_effective_change:
            return Batch(self._attempt.batch.size, before.accumulation)
        return self._attempt.batch

    def _lost_batches(self, ranks: Sequence[Heartbeat]) -> Diagnosis | None:
        """The program is running, so it is ended only for a shrink, and never just to stop it."""
        diagnosis = losing_batches(ranks)
        if diagnosis is None or self._job.recovery.via == "none" or any(_NO_SHRINK in text for text in self._told):
            return None
        outcome = Outcome(further=True, accumulates=any(rank.accumulates for rank in ranks), observed=observe(ranks))
        effect = self._shrink_effect
        batch = self._batch_in_force(effect) if effect and self._shrunk_from else self._attempt.batch
        situation = Situation(diagnosis, outcome, batch, self._since_resume, shrink_effect=effect)
        decision = decide(situation, recovery_policy(self._plan))
        if isinstance(decision, Stop):
            self._tell(f"The program keeps losing training batches to caught OOMs. {_NO_SHRINK} {decision.reason}.")
            return None
        return diagnosis

    # Notes

    def _tell_of_overwritten_files(self) -> None:
        with contextlib.suppress(OSError):
            for path, kept in overwritten_files(self._journal.run, self._attempt.number).items():
                lost = f"The program wrote over {path}, which had changed since the snapshot."
                self._tell(f"{lost} That version is {kept}.")

    def _tell(self, text: str) -> None:
        if text not in self._told and self._journal.remark(events.Note(text)):
            self._told.add(text)
