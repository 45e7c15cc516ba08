"""Where a run stands, and what the user must be told when it goes on under other conditions. Pure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from clusterrun.training.data.batching import Batching
from clusterrun.training.data.order import Position


@dataclass(frozen=True)
class Conditions:
    """What one call of `loop.steps` trains under. `stage` counts those calls."""

    stage: int
    order: dict[str, Any]
    batching: Batching

    def progress(self, position: Position) -> dict[str, Any]:
        """These conditions and `position`, as a checkpoint stores them."""
        return {
            "stage": self.stage,
            "order": self.order,
            "batch": dict(vars(self.batching)),
            "position": position.to_plain(),
        }


def resume(saved: dict[str, Any], now: Conditions, batch_statistics: bool) -> tuple[Position, list[str]]:
    """The position to go on from, given a checkpoint's `saved` progress, and what to tell the user."""
    position = Position.from_plain(saved["position"])
    before = Batching(**saved["batch"])
    notes = []
    if saved["order"] != now.order or before.budget != now.batching.budget:
        old = {**saved["order"], "budget": before.budget}
        new = {**now.order, "budget": now.batching.budget}
        changed = ", ".join(sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)))
        consequence = f"epoch {position.epoch} starts again" if position.taken else "the data order differs from here"
        notes.append(f"The data or its order has changed since the checkpoint ({changed}), so {consequence}.")
        position = Position(position.epoch)
    elif before.cut.effective != now.batching.cut.effective:
        notes.append(
            f"The effective batch changed from {before.cut.effective} to {now.batching.cut.effective}, over all ranks. "
            "No sample is lost or repeated, but the steps differ from here on, as does any schedule that counts them."
        )
    elif before.cut != now.batching.cut:
        notes.append(
            f"The budget is now divided among {now.batching.world_size} ranks, not {before.world_size}. No sample is "
            "lost or repeated, but the steps differ from here on."
        )
    if batch_statistics and before.held != now.batching.held:
        notes.append(batch_statistics_note(now.batching))
    if saved.get("left_early"):
        notes.append("The program had left loop.steps with `break` at this checkpoint, and now trains on from there.")
    return position, notes


def batch_statistics_note(batching: Batching) -> str:
    return (
        f"BatchNorm now takes its statistics from micro-batches of {batching.held:g}, so the weights will not be "
        "exactly those of an undisturbed run."
    )
