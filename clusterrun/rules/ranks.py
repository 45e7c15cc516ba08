"""Compare ranks with one another, and name them."""

from __future__ import annotations

import itertools
import signal
from collections.abc import Iterable, Sequence

from clusterrun.probe.measurements import Unfinished
from clusterrun.probe.stacks.activity import ASYNC_WAIT, BUFFER_SYNC, DEVICE_SYNC, GRADIENT_SYNC, Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.stalls import collectives

_NAMELESS = (DEVICE_SYNC, ASYNC_WAIT)  # these say nothing about the collective behind them
_PARTS_OF_A_STEP = (GRADIENT_SYNC, BUFFER_SYNC, *_NAMELESS)
_BETWEEN_TWO_RANKS = ("send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv")
_STEPS_TO_WIND_DOWN = 10
_PLACES = {
    Activity.FORWARD: "in a forward pass",
    Activity.BACKWARD: "in a backward pass",
    Activity.OPTIMIZER: "in an optimizer step",
    Activity.STEP: "inside a step",
    Activity.COLLECTIVE: "in a collective",
    Activity.DATA: "waiting for its data loader",
    Activity.COMPILE: "compiling",
    Activity.OTHER: "between steps",
    Activity.EXITING: "on its way out",
    Activity.STOPPED: "stopped by a signal",
    Activity.EXITED: "gone",
    Activity.UNSEEN: "unseen by the probe",
}


def has_left(rank: Heartbeat) -> bool:
    return rank.activity in (Activity.EXITED, Activity.EXITING)


def quit_on_sigterm(rank: Heartbeat) -> bool:
    """Whether the program ended early because someone sent it SIGTERM, whatever its exit status says.

    One that trained on for long, or reached the last step that it had announced, did not.
    """
    if rank.exit_code is None or not 0 <= rank.steps_since_sigterm <= _STEPS_TO_WIND_DOWN:
        return False
    return not 0 < rank.total_position <= rank.position


def mark_device_waits(ranks: Sequence[Heartbeat]) -> None:
    """Mark the ranks that wait for their peers without being in a collective's call.

    Under NCCL a rank blocks wherever it next needs the GPU's results, so its stack doesn't show what it waits for. The
    flight recorder tells whether a frozen rank has an unfinished collective. Without one, the rank is taken to wait if
    it has begun a collective that a peer has not, or if its GPU spins and no peer is further on.
    """
    ranks = [rank for rank in ranks if not has_left(rank)]  # whose counts are no longer kept up
    frozen = [rank for rank in ranks if rank.frozen_on_cuda and not rank.call and rank.unfinished != Unfinished.NONE]
    if frozen and len(ranks) > 1:
        ahead = {rank.key for rank in collectives.ahead(ranks)}
        lagging = {rank.key for rank in collectives.lagging(ranks)}
        for rank in frozen:
            is_held_up = rank.gpu_spins or rank.unfinished == Unfinished.SOME
            if rank.key in ahead or (is_held_up and rank.key not in lagging):
                rank.call = DEVICE_SYNC


def extra_ooms(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    """Ranks that caught more OOMs than their peers. If one skipped a batch then, it has been a step short since."""
    fewest = min((rank.ooms for rank in ranks), default=0)
    # One that a rank caught in an earlier validation cost it no step.
    return [rank for rank in ranks if rank.ooms > fewest and (rank.oom_fresh or not rank.oom_outside_training)]


def disagree(ranks: Sequence[Heartbeat]) -> bool:
    """Whether ranks that all wait, or have left, can never meet."""
    waiting = [rank for rank in ranks if not has_left(rank)]
    if len(waiting) < len(ranks):
        return bool(waiting)
    if collectives.wait_in_a_circle(waiting) or any(each.is_a_clash for each in collectives.failed_meetings(waiting)):
        return True
    # With several groups, different calls may be in different groups. A send and a receive belong together.
    if collectives.groups_in_use(waiting) > 1 or any(rank.call in _BETWEEN_TWO_RANKS for rank in waiting):
        return False
    explicit = [rank for rank in waiting if rank.call not in _PARTS_OF_A_STEP]
    if len({rank.call for rank in explicit}) > 1:
        return len({rank.collectives for rank in explicit}) == 1
    stepping = [rank for rank in waiting if rank.call in _PARTS_OF_A_STEP]
    if not explicit or not stepping:
        return False
    if all(rank.call in _NAMELESS for rank in stepping):
        return len({rank.backwards_begun for rank in waiting}) > 1
    # A rank that is ahead has merely finished a collective that the network keeps from the others.
    return min(rank.collectives for rank in explicit) <= max(rank.collectives for rank in stepping)


def out_of_line(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    """Of ranks that disagree, those that stopped stepping first."""
    left = [rank for rank in ranks if has_left(rank)]
    return left if 0 < len(left) < len(ranks) else behind(ranks)


def behind(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    fewest = min((rank.backwards_begun for rank in ranks), default=0)
    return _some(ranks, [rank for rank in ranks if rank.backwards_begun == fewest])


def _some(ranks: Sequence[Heartbeat], chosen: list[Heartbeat]) -> list[Heartbeat]:
    """The chosen ranks, unless they are all of them: what is true of every rank singles out none."""
    return chosen if len(chosen) < len(ranks) else []


def place(rank: Heartbeat) -> str:
    if rank.call:
        return f"waiting in {rank.call}"
    if rank.activity is Activity.EXITED and rank.exit_code is not None:
        killer = fatal_signal(rank.exit_code)
        return f"gone, on {killer.name}" if killer else f"gone, with exit status {rank.exit_code}"
    if rank.phase and rank.activity is not Activity.STOPPED:
        where = f"in phase {rank.phase!r}"
    else:
        where = "starting up" if rank.activity is Activity.OTHER and not rank.started else _PLACES[rank.activity]
    return where + (", holding the GIL" if rank.holds_gil and not has_left(rank) else "")


def fatal_signal(exit_code: int | None) -> signal.Signals | None:
    """The signal that ended a process. bash reports its child's as 128 plus the signal's number."""
    if exit_code is None:
        return None
    number = -exit_code if exit_code < 0 else exit_code - 128
    return signal.Signals(number) if 0 < number < 32 else None


def name_ranks(numbers: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(numbers))
    spans = [[n for _, n in span] for _, span in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    words = [", ".join(map(str, span)) if len(span) < 3 else f"{span[0]}-{span[-1]}" for span in spans]
    listed = ", ".join(words[:8]) + (f", ... ({len(ordered)} in all)" if len(words) > 8 else "")
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"
