"""Watches the optimizers through a step: when the weights begin to change, and whether the step was made at all."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import program


class StepWatch:
    def __init__(self, before_change: Callable[[], None]) -> None:
        self.optimizer_stepped = False  # since `step_begins`
        self._before_change = before_change
        self._backwards_before = program.backward_passes()
        disable = getattr(getattr(torch, "compiler", None), "disable", lambda function: function)
        self._hook = register_optimizer_step_pre_hook(disable(self._before_optimizer_step))

    def close(self) -> None:
        self._hook.remove()

    def step_begins(self) -> None:
        self.optimizer_stepped = False
        self._backwards_before = program.backward_passes()

    def was_given_up(self, passes: int) -> bool:
        """Whether the program has skipped a step that should have had `passes` backward passes, as after an OOM.

        Such a step has no vote. If the ranks agreed to skip it, none votes; if not, the others are still in it.
        """
        return not self.optimizer_stepped and program.backward_passes() - self._backwards_before < passes

    def _before_optimizer_step(self, _optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure")
        if not callable(closure):
            self._change()
            return None

        def closure_then_change() -> Any:  # Lightning makes a step's last forward and backward pass in here
            loss = closure()
            self._change()
            return loss

        return args, {**kwargs, "closure": closure_then_change}

    def _change(self) -> None:
        self.optimizer_stepped = True
        self._before_change()
