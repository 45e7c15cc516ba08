"""Checks that refuse, in good time, what would hang the ranks or lose a model at a resume."""

from __future__ import annotations

from clusterrun.training.checkpoint.sharded import sharded_model_of
from clusterrun.training.checkpoint.tracked_state import TrackedState
from clusterrun.training.data.order import PlannedStep
from clusterrun.training.ddp.replicas import Replicas


def check_tracking(state: TrackedState, replicas: Replicas) -> list[str]:
    """Check that checkpoints would hold all that is trained. Returns what the user should know."""
    if not state.objects:
        return ["Nothing was passed to loop.track, so there will be no checkpoints."]
    tracked = {id(parameter) for module in state.modules for parameter in module.parameters()}
    # An object of the user's own may hold the model.
    only_known = len(state.modules) + len(state.optimizers) == len(state.objects)
    if only_known and any(tracked.isdisjoint(map(id, model.parameters())) for model in replicas.models):
        raise RuntimeError("A model from loop.ddp was not passed to loop.track, so a resume would lose it.")
    if state.sharded_names:
        for optimizer in state.optimizers:
            sharded_model_of(optimizer, state.modules)  # raises now what it would at the first save
        return [
            f"The state of {', '.join(state.sharded_names)} is sharded, so one rank can't rescue it: "
            "a hang or a crash goes back to the last periodic checkpoint."
        ]
    return []


def check_step(plan: PlannedStep, rank: int, ddp_models: int, needs_lockstep: str | None) -> None:
    """Raise if the ranks would wait for one another for ever in this step."""
    if needs_lockstep and not plan.in_lockstep:
        raise RuntimeError(
            f"With {needs_lockstep}, all ranks need equally many micro-batches, and in epoch {plan.epoch} they "
            "would not have. Pass last='fill' or last='drop'; with budget=True, accumulation must also be 1."
        )
    if not plan.micro_batches and ddp_models > 1:
        raise RuntimeError(
            f"Rank {rank} has no sample in the epoch's last step, and can't tell in which order several DDP "
            "models reduce their gradients. Wrap them as one module, or pass last='fill' or last='drop'."
        )
