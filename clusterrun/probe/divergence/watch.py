"""Follows the weights of all the program's optimizers, and tells the worker when they are no longer finite.

Non-finite weights alone are only a suspicion: a learning-rate finder has them, and then rolls back. They count as a
divergence once the program has trained on with them for long, or exits with them, or once `guard.py` sees it about to
save them. The slot's `divergence` says what is known, as JSON with the fields of `records/divergence.py`.
"""

from __future__ import annotations

import json
import threading
import time
import weakref
from typing import Any, Callable

from ..measurements import NONE
from ..state import ProbeState
from .finite_values import device_settles
from .finite_weights import OptimizerWeights, Spoiled
from .kept_checkpoints import KeptCheckpoints

# The program has both of these to roll back. Learning-rate finders make 100 steps.
PATIENCE_STEPS = 200
PATIENCE_SECONDS = 30

_SHARE_OF_TIME = 0.001
_MOST_CREDIT_SECONDS = 0.05
_FREE_OPTIMIZERS = 8  # the first reading of any later one is charged: a program may make one for each step
_IDLE_STEPS = 20  # optimizers that take turns step more often than this
_MOST_SAMPLES = 32
_MOST_PATH_LENGTH = 1000

Observe = Callable[..., None]  # runs a function so that it can't disturb the program


class WeightWatch:
    def __init__(self, state: ProbeState, torch: Any, observe: Observe, kept: KeptCheckpoints, *, stops: bool) -> None:
        self.samples_of: Callable[[int], list[int]] = lambda _step: []  # Loop knows them
        self.stops = stops
        self._checkpoints = kept
        self._state = state
        self._torch = torch
        self._observe = observe
        self.forget()

    def forget(self) -> None:
        self.in_use: list[OptimizerWeights] = []  # those that have stepped lately
        self.certain = False
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._watched: dict[int, OptimizerWeights] = {}  # by the id of an optimizer that lives
        self._optimizers_seen = 0
        self._credit = _MOST_CREDIT_SECONDS
        self._credited_at = time.monotonic()
        self._backwards_at_step = NONE
        self._step_under_way = 0
        self._suspects = False
        self._step_of_finite_save = NONE

    def optimizer_made(self, optimizer: Any) -> None:
        self._made.add(optimizer)

    def after_backward(self) -> None:
        """A compiled optimizer runs no hook, so backward passes stand in until an optimizer's step has been seen."""
        if self._backwards_at_step == NONE:
            self._step_under_way = self._steps_done(self._state.slot.backwards) + 1
            for optimizer in list(self._made):
                self._follow(optimizer)

    def before_step(self, optimizer: Any) -> None:
        """Look at the result of the last step. By now, a program that undoes a bad step at once has done so."""
        slot = self._state.slot
        if self._backwards_at_step == NONE:  # what `after_backward` has watched so far was never stepped
            for weights in self._watched.values():
                weights.start_at(self._steps_done(slot.optimizer_steps))
            self.in_use = []
        if slot.backwards_begun != self._backwards_at_step or not slot.backwards_begun:  # else the same step goes on
            self._backwards_at_step = slot.backwards_begun
            self._step_under_way = self._steps_done(slot.optimizer_steps) + 1
        self._follow(optimizer)

    def _steps_done(self, counted: int) -> int:
        position: int = self._state.slot.position
        return counted if position == NONE else position

    def _follow(self, optimizer: Any) -> None:
        if self.certain and not self.stops:
            return
        began = time.monotonic()
        self._credit = min(_MOST_CREDIT_SECONDS, self._credit + _SHARE_OF_TIME * (began - self._credited_at))
        self._credited_at = began
        has_time = self._credit > 0
        weights = self._watched.get(id(optimizer))
        is_free = weights is None and self._optimizers_seen < _FREE_OPTIMIZERS
        if weights is None:
            if not (is_free or has_time) or self._is_capturing():
                return
            weights = self._watch(optimizer)
        elif weights.on_gpu and self._is_capturing():
            return
        if weights not in self.in_use:
            self._drop_idle()
            self.in_use.append(weights)
        weights.groups = optimizer.param_groups  # loading a state replaces the list
        gpu_seconds = 0.0
        try:
            gpu_seconds = weights.follow(has_time)
            if weights.spoiled or self._suspects:
                self.weigh_suspicion()
        finally:
            weights.step = self._step_under_way
            if has_time and not is_free:
                self._credit -= time.monotonic() - began + gpu_seconds

    def _watch(self, optimizer: Any) -> OptimizerWeights:
        step = self._step_under_way - 1
        weights = self._watched[id(optimizer)] = OptimizerWeights(self._torch, optimizer.param_groups, step)
        self._optimizers_seen += 1
        weakref.finalize(optimizer, self._observe, self._let_go, id(optimizer), weights).atexit = False
        return weights

    def _let_go(self, key: int, weights: OptimizerWeights) -> None:
        """Take a last look as the optimizer is freed: most programs leave `main` before they exit."""
        began = time.monotonic()
        try:
            self._watched.pop(key, None)
            may_read = weights in self.in_use and threading.get_ident() == self._state.thread
            if may_read and not self._is_capturing() and device_settles(weights.parameters()):
                weights.check()
                weights.keep_a_witness()
                self.weigh_suspicion()
        finally:
            weights.groups = []
            self._credit -= time.monotonic() - began

    def _is_capturing(self) -> bool:
        """Whether a CUDA graph is being recorded, which a reading would break or become a part of."""
        cuda = self._torch.cuda
        return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())

    def weigh_suspicion(self) -> None:
        if self.certain:
            return
        self._drop_idle()
        if self.spoiled() is None:
            self._suspects = False
            self._state.slot.write("divergence", "")
        elif any(map(_has_lasted, self.in_use)):
            self.publish("training")
        elif not self._suspects:
            self.publish("")

    def _drop_idle(self) -> None:
        """Forget the weights that training has moved on from, such as a learning-rate finder's copy."""
        self.in_use = [
            weights
            for weights in self.in_use
            if abs(self._step_under_way - weights.step) <= (_IDLE_STEPS if weights.groups else 0)
        ]

    def spoiled(self) -> Spoiled | None:
        found = [weights.spoiled for weights in self.in_use if weights.spoiled]
        return min(found, key=lambda spoiled: spoiled.step, default=None)

    def drop_rolled_back(self) -> None:
        """For when the program saves finite weights: it has rolled back what a finished optimizer left behind."""
        self._step_of_finite_save = self._step_under_way
        self.in_use = [weights for weights in self.in_use if weights.groups or not weights.spoiled]
        self.weigh_suspicion()

    def at_exit(self) -> None:
        if self.is_on() and not self.certain:
            if device_settles(parameter for weights in self.in_use for parameter in weights.parameters()):
                self.check_all()
            if self.spoiled() and self._has_saved_another_training():
                self._state.note("The program's last training diverged. It saved finite weights after that.")
                self.in_use = []
            if self.spoiled():
                self.publish("exit")
            else:
                self.weigh_suspicion()

    def _has_saved_another_training(self) -> bool:
        """As a search over learning rates does, which ends with the largest and then saves the best."""
        return bool(self._state.slot.later_optimizers) and self._step_of_finite_save == self._step_under_way

    def is_on(self) -> bool:
        return self._state.is_open and bool(self._state.slot.progress) and (self.stops or not self.certain)

    def check_all(self) -> None:
        self._drop_idle()
        for weights in list(self.in_use):
            weights.check()

    def publish(self, occasion: str) -> None:
        """Without an `occasion` it is a suspicion."""
        slot = self._state.slot
        spoiled = self.spoiled()
        step = spoiled.step if spoiled else max(self._step_under_way, slot.steps, slot.position)
        samples = self.samples_of(step) if spoiled else []
        from_start = bool(spoiled and spoiled.finite_step is None and step == max(0, slot.resumed_position))
        checkpoint = "" if from_start else self._checkpoints.newest()
        finding = {
            "occasion": occasion,
            "step": step,
            "finite_step": spoiled.finite_step if spoiled else None,
            "counts_whole_run": slot.position != NONE,
            "from_start": from_start,
            "spoiled_tensors": sum(len(each.spoiled.shapes) for each in self.in_use if each.spoiled),
            "tensors": sum(each.count for each in self.in_use),
            "samples": samples[:_MOST_SAMPLES],
            "sample_count": len(samples),
            "checkpoint": checkpoint[:_MOST_PATH_LENGTH],
            "was_loaded": self._checkpoints.was_loaded(checkpoint),
        }
        slot.write("divergence", json.dumps(finding, ensure_ascii=False))
        self._suspects = True
        self.certain = bool(occasion)


def _has_lasted(weights: OptimizerWeights) -> bool:
    spoiled = weights.spoiled
    if spoiled is None:
        return False
    return weights.step - spoiled.step >= PATIENCE_STEPS and time.monotonic() - spoiled.since >= PATIENCE_SECONDS
