"""How long a job may stay quiet, going by where each of its ranks is. `deadlines.py` keeps the time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clusterrun.probe.measurements import Unfinished
from clusterrun.probe.stacks.activity import DEVICE_SYNC, GRADIENT_SYNC, IN_STEP, Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.ranks import disagree, extra_ooms
from clusterrun.rules.stalls import collectives

Key = tuple[int, int]
_MOVE_NO_DATA = ("barrier", "monitored_barrier")
_CARRYING_ON = (Activity.DATA, Activity.COMPILE, Activity.EXITING)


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
class Patience:
    timeouts: Timeouts
    step: Limit
    after_oom: Limit
    computing: frozenset[Key]  # the ranks that have lately kept a processor or a GPU busy, be it by spinning
    transfers: bool  # a rank in a collective has lately moved much data

    def of_each(self, deciding: Sequence[Heartbeat], live: Sequence[Heartbeat]) -> list[Limit]:
        """The limits of the `deciding` ranks, which wait for no peer."""
        # A peer that has met an OOM as well, as in a search for the batch size, is not left waiting by this one.
        waiting = [rank for rank in live if rank.call and not rank.oom_fresh]
        is_awaited = any(rank.started or rank.activity in IN_STEP for rank in waiting)
        has_started = any(rank.started for rank in live)
        return [self._of(rank, is_awaited=is_awaited, job_has_started=has_started) for rank in deciding]

    def when_all_wait(self, ranks: Sequence[Heartbeat], live: Sequence[Heartbeat]) -> Limit:
        started = all(rank.started for rank in live)
        if disagree(ranks):
            usual = self.step if started else self._startup
            return min(usual, self.after_oom) if extra_ooms(ranks) or _oom_since(ranks, started) else usual
        if self._may_be_a_large_transfer(live):
            return self._pause if started else self._startup
        may_compute = self._may_compute(live)
        # A GPU spins alike in a long operation and in a collective that an OOM has left without its partner.
        if _oom_since(ranks, started) and all(rank.gpu_spins for rank in may_compute):
            return min(self.after_oom, self.step if started else self._startup)
        if not started:
            return self._startup
        return self._long_operation if may_compute else self.step

    def _of(self, rank: Heartbeat, *, is_awaited: bool, job_has_started: bool) -> Limit:
        if rank.activity is Activity.STOPPED:
            return self.step
        if rank.activity is Activity.UNSEEN:  # and its peers wait for it
            return self._pause if job_has_started else self._startup
        if rank.phase_timeout:
            return Limit(min(rank.phase_timeout, self.timeouts.longest_idle), f"the timeout of phase {rank.phase!r}")
        in_step = is_in_a_step(rank)
        if in_step and rank.key in self.computing:
            return self._long_operation if rank.started else self._startup
        if not rank.started:
            usual = self._startup
        elif in_step or (rank.beats_only and self.timeouts.step is not None and not rank.phase):
            usual = self.step
        else:
            usual = self._pause
        is_in_the_step_that_failed = rank.oom_fresh and in_step and rank.started
        if is_stuck_in_an_oom(rank) or is_in_the_step_that_failed or (is_awaited and _idles_after_an_oom(rank)):
            return min(usual, self.after_oom)
        return usual

    def _may_be_a_large_transfer(self, live: Sequence[Heartbeat]) -> bool:
        """Whether all ranks have met between steps, in a collective that may just have much to send."""
        if len({rank.backwards_begun for rank in live}) > 1 or any(rank.activity in IN_STEP for rank in live):
            return False
        if self.transfers:
            return True
        # What goes over a GPU's own links can't be seen. A barrier on a GPU also waits for all that came before it.
        may_move_data = all(rank.call not in _MOVE_NO_DATA or rank.frozen_on_cuda for rank in live)
        is_not_the_steps_own = all(rank.collectives_after_step for rank in live)
        return self.timeouts.step is None and may_move_data and is_not_the_steps_own and not collectives.lagging(live)

    def _may_compute(self, live: Sequence[Heartbeat]) -> list[Heartbeat]:
        """The ranks that may only seem to wait. From outside, a long operation in a step can look just the same."""
        ahead = {rank.key for rank in collectives.ahead(live)}
        unsure = [rank for rank in live if rank.call in (GRADIENT_SYNC, DEVICE_SYNC) and rank.activity in IN_STEP]
        return [
            rank
            for rank in unsure
            if rank.key in self.computing and rank.key not in ahead and rank.unfinished != Unfinished.SOME
        ]

    @property
    def _long_operation(self) -> Limit:
        """Nothing tells one from a polling loop, so it has a pause's time, unless the job sets `step_timeout`."""
        return self.step if self.timeouts.step else max(self.step, self._pause)

    @property
    def _pause(self) -> Limit:
        return Limit(self.timeouts.pause, "pause_timeout")

    @property
    def _startup(self) -> Limit:
        return Limit(self.timeouts.startup, "startup_timeout")


def is_in_a_step(rank: Heartbeat) -> bool:
    """A forward pass looks the same in validation. There it is in a phase, or has a batch that is not for training."""
    validates = rank.activity is Activity.FORWARD and rank.last_batch_aside
    return rank.activity in IN_STEP and not (rank.phase or validates)


def is_stuck_in_an_oom(rank: Heartbeat) -> bool:
    """Whether it is still in the handler of an OOM, and has taken no batch and begun no forward pass since."""
    is_in_the_handler = bool(rank.handling) and rank.handling == rank.oom
    return rank.oom_unanswered and is_in_the_handler and not rank.call and rank.activity not in _CARRYING_ON


def _idles_after_an_oom(rank: Heartbeat) -> bool:
    """Whether it has done nothing since an OOM in training. One that it caught in validation cost its peers nothing."""
    return rank.oom_unanswered and not (rank.oom_outside_training or rank.phase or rank.activity in _CARRYING_ON)


def _oom_since(ranks: Sequence[Heartbeat], started: bool) -> bool:
    """Whether a rank has met an OOM since its last step. Before the first, only one that it has not gone on from."""
    return any(rank.oom_unanswered or (rank.oom_fresh and started) for rank in ranks)
