"""Gathers the evidence of a crash or a hang, waits where it is not all in yet, and has `rules/diagnosis/` judge it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from clusterrun.backends.base import Tasks
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.circumstances import with_circumstances
from clusterrun.rules.diagnosis.crashes import diagnose_crash
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.hangs import diagnose_hang
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.rules.diagnosis.victims import diagnose_victims
from clusterrun.rules.stalls.deadlines import Verdict
from clusterrun.rules.stalls.idleness import MAX_IDLE, idle_program
from clusterrun.runs.layout import AttemptDir
from clusterrun.runs.logs import TAIL_BYTES, read_log
from clusterrun.spec.plan import Plan
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt.inspection import inspect_hang
from clusterrun.watchdog.attempt.workers import Workers
from clusterrun.watchdog.owned_journal import OwnedJournal

_PASS_SECONDS = 0.1
_ANSWER_SECONDS = 5  # for a roll call after a crash, and for its culprit to follow its victims out
_LAST_WORD_SECONDS = 65  # a heartbeat may take this long to show on NFS
_LOG_BUDGET_BYTES = 16 * 2**20  # for all ranks together
_PEERS_SECONDS = 3  # for the other ranks to show where they stand, where the diagnosis depends on that
_WORTH_AN_INSPECTION = (Cause.HANG, Cause.RANK_MISMATCH, Cause.DATA_STALL, Cause.NETWORK)


class Investigation:
    def __init__(
        self,
        plan: Plan,
        journal: OwnedJournal,
        watch: AllocationWatch,
        folder: AttemptDir,
        workers: Workers,
        tasks: Tasks,
    ) -> None:
        self._journal = journal
        self._allocation_watch = watch
        self._folder = folder
        self._workers = workers
        self._tasks = tasks
        self._signatures = Signatures((row.cause, row.pattern) for row in plan.site.signatures)
        self._asked_for_gpus = bool(plan.job.resources.gpus_per_node)
        self._is_one_rank_of_ours = plan.job.launch == "ranks" and plan.job.world_size == 1
        self._hang: tuple[Evidence, str] | None = None  # what the last one was diagnosed from
        self._ranks_before_failure: Sequence[Heartbeat] = ()
        self._working_before_failure: frozenset[tuple[int, int]] = frozenset()

    def remember(self, ranks: Sequence[Heartbeat], working: frozenset[tuple[int, int]]) -> None:
        """Keep the job as it is while no rank is failing or gone, and which of its ranks are working."""
        self._ranks_before_failure = ranks
        self._working_before_failure = working

    def hang(self, verdict: Verdict) -> Diagnosis:
        evidence = self._evidence(self._workers.nodes_of(verdict.silent_tasks))
        self._hang = evidence, verdict.describe()
        if verdict.limit.name == MAX_IDLE and not evidence.silent:
            return idle_program(verdict.limit.seconds)
        return with_circumstances(diagnose_hang(*self._hang), evidence)

    def closer_look(self, diagnosis: Diagnosis) -> tuple[Diagnosis, Sequence[Heartbeat]] | None:
        """The last hang, judged again after an inspection, with its heartbeats. None if that could add nothing."""
        assert self._hang
        evidence, stall = self._hang
        if diagnosis.cause not in _WORTH_AN_INSPECTION:
            return None
        evidence = replace(evidence, ranks=inspect_hang(self._workers, evidence.ranks))
        if diagnosis.stop_reason:  # an idle program: the inspection adds its stack, and can't change the verdict
            return diagnosis, evidence.ranks
        return with_circumstances(diagnose_hang(evidence, stall), evidence), evidence.ranks

    def crash(self, is_no_crash: Callable[[], object]) -> Diagnosis | None:
        """None if, once the last heartbeats are in, it turns out not to be a crash."""
        workers = self._workers
        self._await_last_heartbeats()
        give_up = workers.clock.now() + _ANSWER_SECONDS
        patient_until = workers.clock.now() + _PEERS_SECONDS
        while not is_no_crash():
            evidence = self._evidence(workers.unanswered())
            if diagnosis := diagnose_crash(evidence):
                if workers.clock.now() > patient_until or not _may_tell_more(diagnosis, evidence):
                    return with_circumstances(diagnosis, evidence)
            elif workers.all_ended() or self._tasks.poll() is not None or workers.clock.now() > give_up:
                # What killed the workers may be about to reach us too.
                if not workers.all_ended() and workers.wait_until(lambda: self._allocation_watch.signalled, 1):
                    return None
                evidence = replace(self._evidence(workers.unanswered()), working=self._working_before_failure)
                diagnosis = diagnose_crash(evidence) or diagnose_victims(evidence, self._ranks_before_failure)
                return with_circumstances(diagnosis, evidence)
            workers.rest(_PASS_SECONDS)
            workers.poll()
        return None

    def _await_last_heartbeats(self) -> None:
        workers = self._workers
        self._journal.disk_reserve.check()
        workers.order(roll_call=workers.orders.roll_call + 1)
        exit_status = self._tasks.poll()
        if exit_status is None:
            workers.wait_until(lambda: not workers.unanswered() or self._tasks.poll() is not None, _ANSWER_SECONDS)
        elif exit_status == 0 and not self._journal.disk_reserve.full and self._folder.launch.exists():
            # The workers exited normally, so their last heartbeats are written, and only slow to show.
            workers.wait_until(workers.all_ended, _LAST_WORD_SECONDS)
        else:
            workers.wait_until(workers.all_ended, 0.5)

    def _evidence(self, silent: dict[int, str]) -> Evidence:
        ranks = self._workers.ranks
        marks: dict[int, int] = {}  # where several ranks share a log, the earliest
        for rank in ranks:
            marks[rank.task] = min(rank.log_mark, marks.get(rank.task, rank.log_mark))
        share = max(4096, min(TAIL_BYTES, _LOG_BUDGET_BYTES // self._workers.tasks))
        logs = {
            task: read_log(self._folder.log(task), self._signatures, mark=mark, most_bytes=share)
            for task, mark in sorted(marks.items())
        }
        launcher = read_log(self._folder.workers_log, self._signatures)
        return Evidence(
            ranks,
            logs,
            launcher,
            silent=silent,
            asked_for_gpus=self._asked_for_gpus,
            is_one_rank_of_ours=self._is_one_rank_of_ours,
        )


def _may_tell_more(diagnosis: Diagnosis, evidence: Evidence) -> bool:
    """Whether a rank that is still on its way would change the diagnosis. Neither kind is followed by a restart."""
    if diagnosis.cause is Cause.RANK_MISMATCH:
        return any(rank.activity is Activity.EXITING or (rank.live and not rank.stack) for rank in evidence.ranks)
    crashed_at_exit = any(rank.ran_to_its_end and rank.exit_code for rank in evidence.ranks)
    return diagnosis.cause is Cause.ERROR and crashed_at_exit and any(rank.live for rank in evidence.ranks)
