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
        self._loads_of_weights_when_described = 0
        self._has_loaded_a_state = False

    def state_loaded(self) -> None:
        """After an optimizer's `load_state_dict`."""
        self._has_loaded_a_state = True
        slot = self._state.slot
        if slot.optimizer_steps >= START_STEPS:
            slot.later_optimizers += 1  # training begins anew, as after steps that only warm the kernels up

    def before_step(self, optimizer: Any) -> None:
        slot = self._state.slot
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            if slot.optimizer_steps >= START_STEPS:
                slot.later_optimizers += 1  # another stage or fold
        # Some libraries step once without gradients to make the optimizer's state, and load a checkpoint after that.
        loaded_since = slot.loads != self._loads_when_described and not slot.optimizer_steps_with_gradients
        # Others make a few true steps to warm up.
        loaded_weights_since = self._state.loads_of_weights != self._loads_of_weights_when_described
        if self._loads_when_described is None or loaded_since or loaded_weights_since:
            self._loads_when_described = slot.loads
            self._loads_of_weights_when_described = self._state.loads_of_weights
            if slot.rank <= 0:
                with contextlib.suppress(Exception):  # a kind of tensor that can't be read so leaves the start unknown
                    slot.write("first_steps", json.dumps(self._describe(optimizer)) + "\n")

    def _describe(self, optimizer: Any) -> dict[str, Any]:
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        sampled = parameters[:: max(1, len(parameters) // _SAMPLED_TENSORS)]
        return {
            "seed": str(self._torch.initial_seed()),
            "weights": zlib.crc32(repr([first_values(each) for each in sampled]).encode()),
            "writes": sum(each._version for each in parameters),  # torch counts each change in place, such as a load
            "optimizer_restored": any(map(self._has_history, optimizer.state.values())) and self._is_not_its_own(),
        }

    def _has_history(self, state: Any) -> bool:
        """Some optimizers make their state at once: a step count of 0, a flag, or a copy of the weights."""
        if "step" in state:
            return float(state["step"]) > 0
        return self._has_loaded_a_state and any(isinstance(value, self._torch.Tensor) for value in state.values())

    def _is_not_its_own(self) -> bool:
        """Whether an optimizer's history can't just be that of the steps which this process has made."""
        return self._has_loaded_a_state or not self._state.slot.optimizer_steps_with_gradients


def first_values(parameter: Any) -> list[float]:
    local = getattr(parameter, "_local_tensor", parameter).detach()  # of a sharded one, this rank's part
    values: list[float] = local.as_strided((min(_SAMPLED_VALUES, local.numel()),), (1,)).tolist()
    return values
