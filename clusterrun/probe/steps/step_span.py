"""Tells when a rank is inside a step: from its training forward pass to its optimizer's step.

A rank that idles there has the step's short deadline, so a wrong yes could kill a healthy job, and a wrong no only
delays a verdict. A forward pass therefore counts only if it is made from the very place that led to the last backward
pass. It is seen by a hook on all modules, which is set between steps and removes itself at the first model's call.
"""

from __future__ import annotations

import functools
import sys
import time
from typing import Any, Callable

from ..imports import after_import
from ..state import ProbeState
from .trained_weights import TrainedWeights
from .training_loop import calls_to

_MOST_OTHER_CALLS = 16  # of metrics, augmentations and frozen models, before the hook gives up on this step
_HOOK_KEY = -1  # torch numbers its hooks from 0


class StepSpan:
    def __init__(self, state: ProbeState, torch: Any) -> None:
        self._state = state
        self._torch = torch
        self._weights = TrainedWeights()
        self.forward_hook: Any = None
        # Torch's own way into this table makes a handle each time, which takes longer than the hook does.
        self._hooks: dict[int, Any] = torch.nn.modules.module._global_forward_pre_hooks
        self._compiles = False
        self._other_calls = 0
        self._site: object = None  # from where a model was called since the last backward pass
        self._training_site: object = None  # and before that pass
        self._called_at = 0.0
        self._first_pass_ms = 0  # from `_training_site`, when that was new, to the end of its backward pass
        self._passes = 0  # backward passes since the optimizer's step
        self._passes_in_a_step = 0

    def between_passes(self) -> None:
        """A step has ended, or a batch is being taken: what follows is a pause, until the next forward pass."""
        slot = self._state.slot
        slot.leave_step()
        self._other_calls = 0
        if slot.backwards and not self._compiles:
            self._hooks[_HOOK_KEY] = self.forward_hook

    def backward_ended(self) -> None:
        if self._site is not None and self._site != self._training_site:
            self._first_pass_ms = round(1000 * (time.monotonic() - self._called_at))
        self._training_site = self._site
        self._site = None
        self._passes += 1
        if self._passes == self._passes_in_a_step:
            self._state.slot.enter_step()
        else:
            self.between_passes()  # programs log and save between a step's micro-batches

    def step_ended(self) -> None:
        self._passes_in_a_step = self._passes
        self._passes = 0
        self.between_passes()

    def gradients_dropped(self) -> None:
        """After a backward pass or an OOM, that gives up the step. Before either, it is part of it."""
        if self._site is None or self._state.slot.oom_fresh:
            self._passes = 0
            self._state.slot.leave_step()

    def module_called(self, module: Any, frame: Any) -> None:
        is_training = module.training and self._torch.is_grad_enabled() and self._weights.any_in(module)
        self._other_calls += 1
        if is_training or self._other_calls > _MOST_OTHER_CALLS:
            self._stop_looking()
        if is_training:
            # The whole way here counts: a program often evaluates through the very function in which it trains.
            self._training_pass_begins(calls_to(frame))

    def _training_pass_begins(self, site: object) -> None:
        self._site = site
        if site != self._training_site:
            self._called_at = time.monotonic()
            return
        # The first pass from here was not known to be in a step, so the deadline has not learned from it.
        slot = self._state.slot
        slot.first_pass_ms = max(slot.first_pass_ms, self._first_pass_ms)
        slot.enter_step()

    def compiler_is_in_use(self, *_: object) -> None:
        """torch.compile would trace the hook and warn of it. From here on, a step is seen from its backward pass."""
        self._compiles = True
        self._stop_looking()

    def _stop_looking(self) -> None:
        self._hooks.pop(_HOOK_KEY, None)


def install(
    span: StepSpan, torch: Any, observe: Callable[..., None], compiling: Callable[[], bool]
) -> list[Callable[..., Any]]:
    """Watch for forward passes, and for steps that are skipped, as GradScaler skips some. Returns the hooks."""

    def on_forward(module: Any, _inputs: Any) -> None:
        if not compiling():
            observe(span.module_called, module, sys._getframe(1))

    span.forward_hook = on_forward
    after_import("torch._dynamo", lambda: observe(_make_way_for_the_compiler, span, sys.modules["torch._dynamo"]))

    def then_drop_the_step(owner: Any, name: str) -> Callable[..., Any]:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not compiling():
                observe(span.gradients_dropped)
            return result

        setattr(owner, name, method)
        return method

    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    return [
        then_drop_the_step(torch.optim.Optimizer, "zero_grad"),
        then_drop_the_step(torch.nn.Module, "zero_grad"),
        then_drop_the_step(scaler, "update"),
        on_forward,
    ]


def _make_way_for_the_compiler(span: StepSpan, dynamo: Any) -> None:
    if not hasattr(dynamo, "on_compile_start"):  # before torch 2.3, nothing would tell in time
        span.compiler_is_in_use()
        return
    dynamo.on_compile_start(span.compiler_is_in_use)
    original = dynamo.OptimizedModule.__init__

    @functools.wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        span.compiler_is_in_use()  # such a module warns of global hooks before it compiles anything
        original(*args, **kwargs)

    dynamo.OptimizedModule.__init__ = __init__
