"""Which rank should save before an attempt is ended, and what that gained."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from clusterrun.probe.measurements import NONE
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.ranks import has_left

_OUT_OF_REACH = (Activity.STOPPED, Activity.EXITED, Activity.UNSEEN)
_NONE_ABLE = "no rank could save (none can while its optimizer changes the weights, or if the state is sharded)"


def saved_step(ranks: Sequence[Heartbeat]) -> int:
    """The last step that a checkpoint holds; NONE for a program that doesn't tell."""
    return max((max(rank.saved_position, rank.resumed_position) for rank in ranks), default=NONE)


def reached_step(ranks: Sequence[Heartbeat]) -> int:
    return max((rank.position for rank in ranks), default=NONE)


def reachable(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    """The ranks that can still hear an order."""
    return [rank for rank in ranks if rank.activity not in _OUT_OF_REACH and not rank.worker_lost]


def is_writing(rank: Heartbeat) -> bool:
    """A framework's own save is full of collectives. A rank that waits in one for a hung peer will never finish."""
    return rank.saving and not (rank.attachment and rank.call)


def choose_rescuer(ranks: Sequence[Heartbeat], tried: Collection[int]) -> Heartbeat | None:
    """The rank that is furthest on; among equals, one that has not run out of memory."""
    saved = saved_step(ranks)
    able = [rank for rank in reachable(ranks) if rank.rescuable_position > saved and not rank.holds_gil]
    if not able and not tried:
        # A framework's own checkpoint of this very step may be from before the epoch's end. The rank knows.
        level = [rank for rank in reachable(ranks) if rank.attachment and rank.rescuable_position == saved != NONE]
        able = [rank for rank in level if not rank.holds_gil]
    untried = [rank for rank in able if rank.rank not in tried]
    return max(untried, key=lambda rank: (rank.rescuable_position, not rank.oom_fresh, -rank.rank), default=None)


def worth_waiting_for_a_commit(ranks: Sequence[Heartbeat]) -> bool:
    """Whether steps are unsaved, and the ranks that could save them may just be updating their weights."""
    training = [rank for rank in reachable(ranks) if rank.resumed_position != NONE and not has_left(rank)]
    return bool(training) and all(rank.rescuable_position == NONE for rank in training) and not nothing_to_lose(ranks)


def nothing_to_lose(ranks: Sequence[Heartbeat]) -> bool:
    if any(map(is_writing, reachable(ranks))):
        return False
    if reached_step(ranks) == NONE:
        return not any(rank.steps for rank in ranks)
    return saved_step(ranks) >= reached_step(ranks)


def describe_rescue(ranks: Sequence[Heartbeat], saved_before: int, obstacle: str) -> str:
    """What the journal says of a rescue. Empty where none was needed, or the program doesn't tell its checkpoints."""
    saved = saved_step(ranks)
    reached = reached_step(ranks)
    saved_before = max([saved_before, *(rank.resumed_position for rank in ranks)])
    if saved == NONE or reached <= saved_before:
        return ""
    last = f"the checkpoint of step {saved_before}" if saved_before > 0 else "the start"
    if saved > saved_before:
        return f"Saved step {saved}, which keeps the {_steps(saved - max(0, saved_before))} made since {last}."
    why = obstacle or (_NONE_ABLE if reachable(ranks) else "no rank was left that could be asked to save")
    return f"No checkpoint could be taken: {why}. Going back to {last} costs {_steps(reached - max(0, saved))}."


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"
