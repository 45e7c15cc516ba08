"""When a job is hung. Time is an argument here, and heartbeats are values.

A job stalls when no rank advances. It is hung once it has also been quiet, with no visible work, for longer than its
most patient rank allows, which `patience.py` says. Since heartbeats may be late, a deadline that passes only starts a
roll call: the verdict needs an answer from every worker that shows the job still unmoved.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clusterrun.probe.durations import format_duration
from clusterrun.probe.stacks.activity import IN_STEP, Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.stalls.idleness import MAX_IDLE
from clusterrun.rules.stalls.patience import Key, Limit, Patience, is_in_a_step, is_stuck_in_an_oom
from clusterrun.rules.stalls.patience import Timeouts as Timeouts
from clusterrun.rules.stalls.roll_call import RollCall

LEAST_STEP_SECONDS = 60
LEAST_AFTER_OOM_SECONDS = 10
STEP_FACTOR = 10
AFTER_OOM_FACTOR = 3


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
        self._computed_at: dict[Key, float] = {}
        self._transferred_at = -math.inf
        self._advanced_at = self._moved_at = now
        self._roll_call = RollCall(tasks, patience_seconds=timeouts.pause)
        self._quiet_in_step = 0.0
        self.longest_step = 0.0  # the longest quiet time inside a step that progress followed

    def observe(self, now: float, ranks: Sequence[Heartbeat], *, readable: bool = True) -> Verdict:
        """`ranks` holds the last heartbeat known of each; `readable` is False if reading any of them failed."""
        self._note_changes(now, ranks)
        live = [rank for rank in ranks if rank.live]
        idle, total = self._limits(now, ranks, live)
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
        return frozenset(key for key, at in (*self._worked_at.items(), *self._computed_at.items()) if at >= moment)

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
            if before and rank.computing_ticks != before.computing_ticks:
                self._computed_at[key] = now
            if before and rank.call and rank.transfer_ticks != before.transfer_ticks:
                self._transferred_at = now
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
            self._computed_at.clear()
            self.longest_step = max(self.longest_step, self._quiet_in_step)
            self._quiet_in_step = 0.0
        if advanced or moved:
            self._moved_at = now

    def _limits(self, now: float, ranks: Sequence[Heartbeat], live: Sequence[Heartbeat]) -> tuple[Limit, Limit]:
        """How long the job may be quiet, and how long it may go without progress."""
        timeouts = self._timeouts
        busy = Limit(timeouts.busy, "busy_timeout")
        if not live:
            return _NEVER, _NEVER
        if _is_unseen(live):
            return min(_NEVER, Limit(timeouts.longest_idle, MAX_IDLE)), _NEVER
        if all(rank.activity is Activity.STOPPED for rank in live):
            return busy, busy  # someone suspended the job
        step = self._step_limit(live)
        patience = Patience(
            timeouts,
            step,
            after_oom=min(self._oom_limit(), step),
            computing=frozenset(key for key, at in self._computed_at.items() if now - at <= step.seconds),
            transfers=now - self._transferred_at <= step.seconds,
        )
        # A rank that waits for a peer shares that peer's deadline.
        deciding = [rank for rank in live if not rank.call or rank.phase]
        if any(is_stuck_in_an_oom(rank) for rank in live):
            deciding = [rank for rank in deciding if not rank.call or rank.phase_timeout]
        limits = patience.of_each(deciding, live) or [patience.when_all_wait(ranks, live)]
        if len({rank.task for rank in ranks}) < self._tasks:
            limits.append(Limit(timeouts.startup, "startup_timeout"))
        idle = max(limits)
        declared = deciding and all(rank.phase_timeout and rank.activity is not Activity.STOPPED for rank in deciding)
        return idle, idle if declared else max(idle, busy)

    def _step_limit(self, live: Sequence[Heartbeat]) -> Limit:
        # A first pass was timed whole, work and all, and had a pause's time. So it earns no more than that.
        first_pass = max(rank.first_pass_ms for rank in live) / 1000
        by_the_first_pass = min(STEP_FACTOR * first_pass, self._timeouts.pause)
        learned = max(LEAST_STEP_SECONDS, STEP_FACTOR * self.longest_step, by_the_first_pass)
        return Limit(
            self._timeouts.step or min(learned, self._timeouts.busy, self._timeouts.longest_idle), "step_timeout"
        )

    def _oom_limit(self) -> Limit:
        return Limit(max(LEAST_AFTER_OOM_SECONDS, AFTER_OOM_FACTOR * self.longest_step), "the limit after an OOM")


def _is_unseen(live: Sequence[Heartbeat]) -> bool:
    """Whether the probe can't see some rank, and no peer is seen to wait."""
    return any(rank.activity is Activity.UNSEEN for rank in live) and not any(rank.call for rank in live)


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
    if is_in_a_step(after):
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
