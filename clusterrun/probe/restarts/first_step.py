"""Describes the weights as they are just before the first optimizer step.

A program may restore its weights from a format that the probe can't see. This description gives that away: it then
differs from the first attempt's. It only reads a few values, once.
"""

from __future__ import annotations

import contextlib
import json
import weakref
import zlib
from typing import Any

from ..measurements import START_STEPS
from ..state import ProbeState

_SAMPLED_TENSORS = 16
_SAMPLED_VALUES = 4


class FirstStep:
    def __init__(self, state: ProbeState, torch: Any) -> None:
        self._state = state
        self._torch = torch
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._loads_when_described: int | None = None

    def before_step(self, optimizer: Any) -> None:
        slot = self._state.slot
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            if slot.optimizer_steps >= START_STEPS:
                slot.later_optimizers += 1  # another stage or fold
        # Some libraries step once without gradients to make the optimizer's state, and load a checkpoint after that.
        loaded_since = slot.loads != self._loads_when_described and not slot.optimizer_steps_with_gradients
        if self._loads_when_described is None or loaded_since:
            self._loads_when_described = slot.loads
            if slot.rank <= 0:
                with contextlib.suppress(Exception):  # a kind of tensor that can't be read so leaves the start unknown
                    slot.write("first_steps", json.dumps(self._describe(optimizer)) + "\n")

    def _describe(self, optimizer: Any) -> dict[str, Any]:
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        sampled = parameters[:: max(1, len(parameters) // _SAMPLED_TENSORS)]
        return {
            "seed": str(self._torch.initial_seed()),
            "weights": zlib.crc32(repr([_first_values(each) for each in sampled]).encode()),
            "writes": sum(each._version for each in parameters),  # torch counts each change in place, such as a load
            "optimizer_restored": any(_has_history(state) for state in optimizer.state.values()),
        }


def _first_values(parameter: Any) -> list[float]:
    local = getattr(parameter, "_local_tensor", parameter).detach()  # of a sharded one, this rank's part
    values: list[float] = local.as_strided((min(_SAMPLED_VALUES, local.numel()),), (1,)).tolist()
    return values


def _has_history(state: Any) -> bool:
    """Some optimizers make their state at once, with a step count of 0."""
    return bool(state) and float(state.get("step", 1)) > 0
