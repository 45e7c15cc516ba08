"""When a job is hung. Time is an argument here, and heartbeats are values.

A job stalls when no rank advances. It is hung once it has also been quiet, with no visible work, for longer than its
most patient rank allows. Since heartbeats may be late, a deadline that passes only starts a roll call: the verdict
needs an answer from every worker that shows the job still unmoved.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clusterrun.probe.activity import IN_STEP, Activity
from clusterrun.probe.durations import format_duration
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.ranks import disagree, extra_ooms
from clusterrun.rules.roll_call import RollCall

LEAST_STEP_SECONDS = 60
LEAST_AFTER_OOM_SECONDS = 10
STEP_FACTOR = 10
AFTER_OOM_FACTOR = 3

Key = tuple[int, int]


@dataclass(frozen=True)
class Timeouts:
    step: float | None  # None learns it
    pause: float
    startup: float
    busy: float
    longest_idle: float = math.inf  # the site's cap on what is learned or declared


@dataclass(frozen=True, order=True)
class Limit:
    seconds: float
    name: str


@dataclass(frozen=True)
class Verdict:
    """Whether the job is hung, and which deadline applies to it."""

    stalled_seconds: float
    quiet_seconds: float
    limit: Limit
    roll_call: int = 0  # the workers must be asked for this one
    hung: bool = False
    silent_tasks: frozenset[int] = frozenset()

    def describe(self) -> str:
        limit = f"{self.limit.name} is {format_duration(self.limit.seconds)}"
        stalled = format_duration(self.stalled_seconds)
        if self.quiet_seconds <= self.limit.seconds:
            return f"no step for {stalled}, though there was work; {limit}"
        return f"no step for {stalled}, and no work for {format_duration(self.quiet_seconds)}; {limit}"


_NEVER = Limit(math.inf, "none: the probe can't see the program")


class Deadlines:
    def __init__(self, timeouts: Timeouts, tasks: int, now: float) -> None:
        self._timeouts = timeouts
        self._tasks = tasks
        self._last: dict[Key, Heartbeat] = {}
        self._heard_at: dict[int, float] = {}
        self._worked_at: dict[Key, float] = {}
        self._advanced_at = self._moved_at = now
        self._roll_call = RollCall(tasks, patience_seconds=timeouts.pause)
        self._quiet_in_step = 0.0
        self.longest_step = 0.0  # the longest quiet time inside a step that progress followed

    def observe(self, now: float, ranks: Sequence[Heartbeat], *, readable: bool = True) -> Verdict:
        """`ranks` holds the last heartbeat known of each; `readable` is False if reading any of them failed."""
        self._note_changes(now, ranks)
        live = [rank for rank in ranks if rank.live]
        idle, total = self._limits(ranks, live)
        if live and all(rank.activity in IN_STEP or (rank.call and rank.started) for rank in live):
            # Only as far as every worker has confirmed it: a late file is no slow step.
            confirmed = min(self._heard_at[rank.task] for rank in live) - self._moved_at
            self._quiet_in_step = max(self._quiet_in_step, confirmed)

        stalled = now - self._advanced_at
        quiet = now - self._moved_at
        limit = total if stalled > total.seconds and quiet <= idle.seconds else idle
        if quiet <= idle.seconds and stalled <= total.seconds:
            self._roll_call.call_off()
            return Verdict(stalled, quiet, limit)
        silent = self._roll_call.hold(now, ranks, readable=readable)
        return Verdict(stalled, quiet, limit, self._roll_call.number, silent is not None, silent or frozenset())

    def forgive(self, now: float) -> None:
        """Start the deadline afresh, after the supervisor has done something that may free the job."""
        self._advanced_at = self._moved_at = now
        self._roll_call.call_off()

    def worked_since(self, moment: float) -> frozenset[Key]:
        return frozenset(key for key, at in self._worked_at.items() if at >= moment)

    def _note_changes(self, now: float, ranks: Sequence[Heartbeat]) -> None:
        advanced = moved = False
        heard = set()
        for rank in ranks:
            key = rank.key
            before = self._last.get(key)
            if before is None or before.tick != rank.tick:
                heard.add(rank.task)
            if before and rank.steps > before.steps and rank.tick > before.tick + 1:
                # Heartbeats were missed, so nobody watched these steps. Take their mean length, up to a point: a
                # longer gap may hide a pause.
                unwatched = min(now - self._heard_at[rank.task], LEAST_STEP_SECONDS)
                self._quiet_in_step = max(self._quiet_in_step, unwatched / (rank.steps - before.steps))
            if before is None or _advanced(before, rank):
                advanced = True
                self._worked_at[key] = now
            elif _worked(before, rank):
                moved = True
                self._worked_at[key] = now
            elif _changed_place(before, rank):
                moved = True
        self._last = {rank.key: rank for rank in ranks}
        self._heard_at.update(dict.fromkeys(heard, now))
        if advanced:
            self._advanced_at = now
            self.longest_step = max(self.longest_step, self._quiet_in_step)
            self._quiet_in_step = 0.0
        if advanced or moved:
            self._moved_at = now

    def _limits(self, ranks: Sequence[Heartbeat], live: Sequence[Heartbeat]) -> tuple[Limit, Limit]:
        """How long the job may be quiet, and how long it may go without progress."""
        busy = Limit(self._timeouts.busy, "busy_timeout")
        if not live or any(rank.activity is Activity.UNSEEN for rank in live):
            return _NEVER, _NEVER
        if all(rank.activity is Activity.STOPPED for rank in live):
            return busy, busy  # someone suspended the job
        # A rank that waits for a peer shares that peer's deadline.
        deciding = [rank for rank in live if not rank.call or rank.phase]
        if any(_is_stuck_in_an_oom(rank) for rank in live):
            deciding = [rank for rank in deciding if not rank.call or rank.phase_timeout]
        limits = [self._limit(rank) for rank in deciding] or [self._limit_when_all_wait(ranks, live)]
        if len({rank.task for rank in ranks}) < self._tasks:
            limits.append(Limit(self._timeouts.startup, "startup_timeout"))
        idle = max(limits)
        declared = deciding and all(rank.phase_timeout and rank.activity is not Activity.STOPPED for rank in deciding)
        return idle, idle if declared else max(idle, busy)

    def _limit(self, rank: Heartbeat) -> Limit:
        timeouts = self._timeouts
        if rank.activity is Activity.STOPPED:
            return self._step_limit()
        if rank.phase_timeout:
            return Limit(min(rank.phase_timeout, timeouts.longest_idle), f"the timeout of phase {rank.phase!r}")
        in_step = rank.activity in IN_STEP and not rank.phase
        if not rank.started:
            usual = Limit(timeouts.startup, "startup_timeout")
        elif in_step or (rank.beats_only and timeouts.step is not None and not rank.phase):
            usual = self._step_limit()
        else:
            usual = Limit(timeouts.pause, "pause_timeout")
        # A rank that went on to other work after an OOM has dealt with it, as far as its next pause is concerned.
        in_a_later_phase = rank.phase and not _is_stuck_in_an_oom(rank)
        carried_on = in_a_later_phase or rank.activity in (Activity.DATA, Activity.COMPILE, Activity.EXITING)
        if (rank.oom_unanswered and not carried_on) or (rank.oom_fresh and in_step and rank.started):
            return min(usual, self._oom_limit())
        return usual

    def _limit_when_all_wait(self, ranks: Sequence[Heartbeat], live: Sequence[Heartbeat]) -> Limit:
        started = all(rank.started for rank in live)
        usual = self._step_limit() if started else Limit(self._timeouts.startup, "startup_timeout")
        fresh = any(rank.oom_unanswered or (rank.oom_fresh and started) for rank in ranks)
        return min(usual, self._oom_limit()) if fresh or (extra_ooms(ranks) and disagree(ranks)) else usual

    def _step_limit(self) -> Limit:
        learned = max(LEAST_STEP_SECONDS, STEP_FACTOR * self.longest_step)
        return Limit(
            self._timeouts.step or min(learned, self._timeouts.busy, self._timeouts.longest_idle), "step_timeout"
        )

    def _oom_limit(self) -> Limit:
        learned = Limit(max(LEAST_AFTER_OOM_SECONDS, AFTER_OOM_FACTOR * self.longest_step), "the limit after an OOM")
        return min(learned, self._step_limit())


def _is_stuck_in_an_oom(rank: Heartbeat) -> bool:
    """Whether it is still in the handler of an OOM, and has taken no batch and begun no forward pass since."""
    return rank.oom_unanswered and bool(rank.handling) and rank.handling == rank.oom and not rank.call


def _advanced(before: Heartbeat, after: Heartbeat) -> bool:
    return (
        after.progress != before.progress
        or after.phase_changes != before.phase_changes
        or (before.activity is Activity.UNSEEN and after.activity is not Activity.UNSEEN)
        or (before.activity is Activity.STOPPED and after.activity is not Activity.STOPPED)
        or (after.pid != before.pid and before.started)  # the script has gone on to its next program
    )


def _worked(before: Heartbeat, after: Heartbeat) -> bool:
    if after.passes != before.passes or after.compiler_ticks != before.compiler_ticks:
        return True
    if after.call:
        return False  # NCCL spins while it waits
    if after.activity in IN_STEP and not after.phase:
        return after.new_stacks != before.new_stacks  # a polling loop burns processor time too
    return after.busy_ticks != before.busy_ticks


def _changed_place(before: Heartbeat, after: Heartbeat) -> bool:
    """A new place has its own deadline, which starts when the rank gets there."""
    return (
        after.activity is not before.activity
        or after.call != before.call
        or after.phase != before.phase
        or after.pid != before.pid
        or after.collectives != before.collectives
        or after.backwards_begun != before.backwards_begun
        or after.oom_fresh != before.oom_fresh
        or after.suspensions != before.suspensions
    )
