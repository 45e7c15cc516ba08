"""Tells the worker when the weights have diverged, and keeps them out of the program's checkpoints.

Non-finite weights alone are only a suspicion: a learning-rate finder has them, and then rolls back. They count as a
divergence once the program is about to save them or to destroy a finite checkpoint, has trained on with them for long,
or exits with them. The slot's `divergence` says what is known, as JSON with the fields of `records/divergence.py`.

A save can't wait for the supervisor, which may be gone, and an exception could be caught. So under `on_nan: stop` the
process exits in place of the save. Everything here runs on the program's own threads, or inside a save.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import json
import os
import sys
import threading
import time
import weakref
from typing import Any, Callable, Iterator

from ..imports import after_import
from ..measurements import NONE
from ..state import ProbeState
from .finite_values import count_non_finite, device_settles, has_nan, mostly_nan, readable, tensors_in
from .finite_weights import OptimizerWeights, Spoiled
from .kept_checkpoints import KeptCheckpoints

ON_NAN_VARIABLE = "CLUSTERRUN_ON_NAN"
REFUSED_STATUS = 1
# The program has both of these to roll back. Learning-rate finders make 100 steps.
PATIENCE_STEPS = 200
PATIENCE_SECONDS = 30

_SHARE_OF_TIME = 0.001
_MOST_CREDIT_SECONDS = 0.05
_FREE_OPTIMIZERS = 8  # the first reading of any later one is charged: a program may make one for each step
_IDLE_STEPS = 20  # optimizers that take turns step more often than this
_OTHER_SAVES_SECONDS = 60
_MOST_SAMPLES = 32
_MOST_PATH_LENGTH = 1000

Observe = Callable[..., None]


def install(state: ProbeState, torch: Any, observe: Observe, compiling: Callable[[], bool]) -> list[Callable[..., Any]]:
    """Give `state` its guard. Returns the hooks. `observe` runs a function so that it can't disturb the program."""
    guard = state.weight_guard = WeightGuard(state, torch, observe)
    initialise = torch.optim.Optimizer.__init__

    @functools.wraps(initialise)
    def initialise_and_note(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        if not compiling():
            observe(guard.optimizer_made, optimizer)

    def before_step(optimizer: Any, *_: Any) -> None:
        if not compiling():
            observe(guard.before_step, optimizer)

    torch.optim.Optimizer.__init__ = initialise_and_note
    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_pre_hook", None)
    if register:
        register(before_step)
    after_import("safetensors.torch", lambda: _show_contents_of_safetensors(guard))
    atexit.register(observe, guard.at_exit)
    os.register_at_fork(after_in_child=guard.forget)
    return [initialise_and_note, before_step]


def _show_contents_of_safetensors(guard: WeightGuard) -> None:
    """The function beneath this one, which `restarts/checkpoint_files.py` wraps, gets only bytes."""
    module: Any = sys.modules["safetensors.torch"]
    original = getattr(module, "save_file", None)
    if original is None:
        return

    @functools.wraps(original)
    def save_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        with guard.saving(filename, tensors, holds_weights=True):
            return original(tensors, filename, *args, **kwargs)

    module.save_file = save_file


class WeightGuard:
    def __init__(self, state: ProbeState, torch: Any, observe: Observe) -> None:
        self.samples_of: Callable[[int], list[int]] = lambda _step: []  # Loop knows them
        self.checkpoints = KeptCheckpoints(lambda: observe(self._judge_weights, "removal"))
        self._state = state
        self._torch = torch
        self._observe = observe
        self._stops = os.environ.get(ON_NAN_VARIABLE) == "stop"
        self.forget()

    def forget(self) -> None:
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._watched: dict[int, OptimizerWeights] = {}  # by the id of an optimizer that lives
        self._in_use: list[OptimizerWeights] = []  # those that have stepped lately
        self._optimizers_seen = 0
        self._credit = _MOST_CREDIT_SECONDS
        self._credited_at = time.monotonic()
        self._backwards_at_step = NONE
        self._step_under_way = 0
        self._suspects = False
        self._certain = False
        self._writers: set[int] = set()  # the threads that are in a save which was let through

    # In each step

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
            self._in_use = []
        if slot.backwards_begun != self._backwards_at_step or not slot.backwards_begun:  # else the same step goes on
            self._backwards_at_step = slot.backwards_begun
            self._step_under_way = self._steps_done(slot.optimizer_steps) + 1
        self._follow(optimizer)

    def _steps_done(self, counted: int) -> int:
        position: int = self._state.slot.position
        return counted if position == NONE else position

    def _follow(self, optimizer: Any) -> None:
        if self._certain and not self._stops:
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
        if weights not in self._in_use:
            self._drop_idle()
            self._in_use.append(weights)
        weights.groups = optimizer.param_groups  # loading a state replaces the list
        gpu_seconds = 0.0
        try:
            gpu_seconds = weights.follow(has_time)
            if weights.spoiled or self._suspects:
                self._weigh_suspicion()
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
            may_read = weights in self._in_use and threading.get_ident() == self._state.thread
            if may_read and not self._is_capturing() and device_settles(weights.parameters()):
                weights.check()
                weights.keep_a_witness()
                self._weigh_suspicion()
        finally:
            weights.groups = []
            self._credit -= time.monotonic() - began

    def _is_capturing(self) -> bool:
        """Whether a CUDA graph is being recorded, which a reading would break or become a part of."""
        cuda = self._torch.cuda
        return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())

    def _weigh_suspicion(self) -> None:
        if self._certain:
            return
        self._drop_idle()
        if self._spoiled() is None:
            self._suspects = False
            self._state.slot.write("divergence", "")
        elif any(map(_has_lasted, self._in_use)):
            self._publish("training")
        elif not self._suspects:
            self._publish("")

    def _drop_idle(self) -> None:
        """Forget the weights that training has moved on from, such as a learning-rate finder's copy."""
        self._in_use = [
            weights
            for weights in self._in_use
            if abs(self._step_under_way - weights.step) <= (_IDLE_STEPS if weights.groups else 0)
        ]

    def _spoiled(self) -> Spoiled | None:
        found = [weights.spoiled for weights in self._in_use if weights.spoiled]
        return min(found, key=lambda spoiled: spoiled.step, default=None)

    # At saves, and at the end

    @contextlib.contextmanager
    def saving(self, target: Any, contents: Any, *, holds_weights: bool) -> Iterator[None]:
        """Around the writing of `contents`, which are None if unknown. A refused save never begins."""
        thread = threading.get_ident()
        if thread in self._writers:
            yield
            return
        # In a folder, only the index of a distributed checkpoint is left to write: `before_save` has judged the rest.
        if not (contents is None and isinstance(target, (str, os.PathLike)) and os.path.isdir(target)):
            self._observe(self._judge_save, contents, holds_weights)
        self._writers.add(thread)
        try:
            yield
        finally:
            self._writers.discard(thread)
        if holds_weights:
            self._observe(self._keep, target)

    def _keep(self, file: Any) -> None:
        if self._certain or not self._state.is_open:
            return
        if isinstance(file, io.BytesIO):
            self.checkpoints.expect_copy(file.tell())
        else:
            self.checkpoints.add(os.fsdecode(file if isinstance(file, (str, bytes, os.PathLike)) else file.name))

    def before_save(self) -> None:
        """Before a save of the present weights, where its contents can't be seen."""
        self._observe(self._judge_weights, "save")

    def refuse_save(self) -> None:
        """Before a save that the caller knows to hold non-finite weights."""
        if threading.get_ident() == self._state.thread:
            self._observe(self._check_all)
        self._refuse("save")

    def at_exit(self) -> None:
        if self._is_watching() and not self._certain:
            if device_settles(parameter for weights in self._in_use for parameter in weights.parameters()):
                self._check_all()
            if self._spoiled():
                self._publish("exit")
            else:
                self._weigh_suspicion()

    def _is_watching(self) -> bool:
        return self._state.is_open and bool(self._state.slot.progress) and (self._stops or not self._certain)

    def _check_all(self) -> None:
        self._drop_idle()
        for weights in list(self._in_use):
            weights.check()

    def _judge_weights(self, occasion: str) -> None:
        if not self._is_watching() or threading.get_ident() in self._writers:
            return
        if _is_a_thread_of_the_program():
            self._check_all()
            if self._spoiled():
                self._refuse(occasion)
            self._weigh_suspicion()

    def _judge_save(self, contents: Any, holds_weights: bool) -> None:
        if contents is None:
            self._judge_weights("save")
        elif self._is_watching():
            if self._would_write_spoiled_weights(contents, holds_weights):
                self._refuse("save")
            elif holds_weights:  # the program may have rolled back what an optimizer left behind
                self._in_use = [weights for weights in self._in_use if weights.groups or not weights.spoiled]
                self._weigh_suspicion()

    def _would_write_spoiled_weights(self, contents: Any, holds_weights: bool) -> bool:
        """A program may save other things while its weights are not finite: the bad batch, or its best weights."""
        found = [(key, tensor, readable(tensor)) for key, tensor in tensors_in(contents)]
        saved = [(key, tuple(tensor.shape), values) for key, tensor, values in found if values is not None]
        non_finite = [(key, shape, values) for key, shape, values in saved if count_non_finite(values)]
        is_opaque = holds_weights and not found  # such as NumPy arrays
        if not non_finite and not is_opaque:
            return False
        sees_weights = threading.get_ident() == self._state.thread and any(each.groups for each in self._in_use)
        if sees_weights:
            self._check_all()
        spoiled_shapes = {shape for each in self._in_use if each.spoiled for shape in each.spoiled.shapes}
        if spoiled_shapes:
            is_state = holds_weights and (is_opaque or any(has_nan(values) for _, _, values in non_finite))
            return is_state or any(shape in spoiled_shapes for _, shape, _ in non_finite)
        if not holds_weights or (sees_weights and self._state.slot.world_size <= 1):
            return False
        # Only the contents can tell: they have other ranks' shards, this is another thread, or there is no optimizer.
        finite_shapes = {shape for each in self._in_use for shape in each.finite_shapes}
        if any(_names_a_weight(key) and shape in finite_shapes and has_nan(each) for key, shape, each in non_finite):
            return True
        return mostly_nan([values for key, _, values in saved if _names_a_weight(key)])

    def _refuse(self, occasion: str) -> None:
        if not self._certain:
            self._observe(self._publish, occasion)
        if not self._stops:
            return
        give_up = time.monotonic() + _OTHER_SAVES_SECONDS
        while self._writers - {threading.get_ident()} and time.monotonic() < give_up:
            time.sleep(0.01)  # another thread is writing finite weights
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        with contextlib.suppress(Exception):
            print(
                "clusterrun: The weights are no longer finite. Stopping before the save.", file=sys.stderr, flush=True
            )
        os._exit(REFUSED_STATUS)

    def _publish(self, occasion: str) -> None:
        """Without an `occasion` it is a suspicion."""
        slot = self._state.slot
        spoiled = self._spoiled()
        step = spoiled.step if spoiled else max(self._step_under_way, slot.steps, slot.position)
        samples = self.samples_of(step) if spoiled else []
        from_start = bool(spoiled and spoiled.finite_step is None and step == max(0, slot.resumed_position))
        checkpoint = "" if from_start else self.checkpoints.newest()
        finding = {
            "occasion": occasion,
            "step": step,
            "finite_step": spoiled.finite_step if spoiled else None,
            "counts_whole_run": slot.position != NONE,
            "from_start": from_start,
            "spoiled_tensors": sum(len(each.spoiled.shapes) for each in self._in_use if each.spoiled),
            "tensors": sum(each.count for each in self._in_use),
            "samples": samples[:_MOST_SAMPLES],
            "sample_count": len(samples),
            "checkpoint": checkpoint[:_MOST_PATH_LENGTH],
            "was_loaded": self.checkpoints.was_loaded(checkpoint),
        }
        slot.write("divergence", json.dumps(finding, ensure_ascii=False))
        self._suspects = True
        self._certain = bool(occasion)


def _has_lasted(weights: OptimizerWeights) -> bool:
    spoiled = weights.spoiled
    if spoiled is None:
        return False
    return weights.step - spoiled.step >= PATIENCE_STEPS and time.monotonic() - spoiled.since >= PATIENCE_SECONDS


def _is_a_thread_of_the_program() -> bool:
    """False on a side thread, which `threading` does not list, or lists as a dummy."""
    own = [thread for thread in threading.enumerate() if thread.ident == threading.get_ident()]
    return any(type(thread).__name__ != "_DummyThread" for thread in own)


def _names_a_weight(key: str) -> bool:
    return key.endswith(("weight", "bias"))
