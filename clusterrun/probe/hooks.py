"""Count steps in the program's torch.

Only calls that happen about once a step are wrapped. Forward passes are left to the sampler: a hook on them would
run for every layer, and torch.compile would have to trace it.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable

from . import oom
from .divergence import guard
from .imports import after_import
from .restarts import checkpoint_files
from .restarts.batches import BatchMeter
from .restarts.first_step import FirstStep
from .state import ProbeState, default_group

_GROUP_WAIT_SECONDS = 2


def install_when_torch_loads(state: ProbeState) -> None:
    def install() -> None:
        try:
            _install(state, sys.modules["torch"])
        except Exception as error:
            state.stand_aside(error)

    after_import("torch", install)


def _install(state: ProbeState, torch: Any) -> None:
    oom.watch_device_errors(state, torch)
    _check_before_waits(state)
    _keep_groups_from_the_sampler(state)
    compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
    meter = BatchMeter(state, torch)
    first_step = FirstStep(state, torch)
    hooks: list[Callable[..., Any]] = [
        _count_backwards(state, torch, compiling),
        _look_before_steps(state, first_step, compiling),
        _note_loaded_states(first_step, torch),
        _count_optimizer_steps(state, meter, compiling),
        _count_batches(state, meter, torch, compiling),
        *guard.install(state, torch, _observe, compiling),
        *checkpoint_files.install(state, torch),
        _only_makes_state,
        _observe,
    ]
    after_import("torch._dynamo", lambda: _hide_from_the_compiler(hooks))


def _hide_from_the_compiler(hooks: list[Callable[..., Any]]) -> None:
    """Keep Dynamo from compiling a hook that runs after a graph break, which would then count nothing."""
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    for hook in hooks if skip_code else ():
        skip_code(hook.__code__)  # type: ignore[misc]


def _check_before_waits(state: ProbeState) -> None:
    """Look for a failed allocation before each wait for an event, a queue or a future.

    Such a wait overwrites errno, and it is what a program that gave up on a step tends to do next.
    """
    original = threading.Condition.wait

    @functools.wraps(original)
    def wait(self: threading.Condition, timeout: float | None = None) -> bool:
        state.check_allocations()
        return original(self, timeout)

    threading.Condition.wait = wait  # type: ignore[method-assign]


def _keep_groups_from_the_sampler(state: ProbeState) -> None:
    """Make `destroy_process_group` wait until the sampler has let go of the group, so it never runs the destructor."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    original = getattr(c10d, "_update_default_pg", None)
    if original is None:
        return

    @functools.wraps(original)
    def update_default_group(*args: Any, **kwargs: Any) -> Any:
        old_group = default_group()
        result = original(*args, **kwargs)
        if old_group is not None and state.using_group.acquire(timeout=_GROUP_WAIT_SECONDS):
            state.using_group.release()
        return result

    c10d._update_default_pg = update_default_group


def _count_backwards(state: ProbeState, torch: Any, compiling: Callable[[], bool]) -> Callable[..., Any]:
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing calls backward inside backward.
        if compiling() or state.in_backward:
            return original(*args, **kwargs)
        if not state.is_open:
            state.open()
        # The sampler finds the rank too, but a rank may die before the next sample.
        if not state.slot.backwards_begun:
            state.find_rank()
        state.check_allocations()
        state.thread = threading.get_ident()
        state.in_backward = True
        state.slot.backwards_begun += 1
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            if oom.is_oom(error):
                state.saw_oom(oom.describe(error))
            raise
        finally:
            state.in_backward = False
        if not state.slot.optimizer_steps:
            _observe(state.weight_guard.watch.after_backward)
        state.slot.backwards += 1
        return result

    torch.autograd.backward = backward
    return backward


def _look_before_steps(state: ProbeState, first_step: FirstStep, compiling: Callable[[], bool]) -> Callable[..., Any]:
    def look(optimizer: Any) -> None:
        try:
            first_step.before_step(optimizer)
        finally:
            state.weight_guard.before_step(optimizer)

    def before_step(optimizer: Any, *_: Any) -> None:
        if not compiling():
            _observe(look, optimizer)

    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_pre_hook", None)
    if register:
        register(before_step)
    return before_step


def _note_loaded_states(first_step: FirstStep, torch: Any) -> Callable[..., Any]:
    original = torch.optim.Optimizer.load_state_dict

    @functools.wraps(original)
    def load_state_dict(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _observe(first_step.state_loaded)
        return result

    torch.optim.Optimizer.load_state_dict = load_state_dict
    return load_state_dict


def _observe(observation: Callable[..., None], *args: Any) -> None:
    """Run code that looks at the program's own objects. It may fail, and it is never to be compiled."""
    dynamo: Any = sys.modules.get("torch._C._dynamo.eval_frame")
    compiler = dynamo.set_eval_frame(None) if dynamo else None
    try:
        observation(*args)
    except Exception:
        pass  # what could not be seen stays unknown
    finally:
        if dynamo:
            dynamo.set_eval_frame(compiler)


def _count_optimizer_steps(state: ProbeState, meter: BatchMeter, compiling: Callable[[], bool]) -> Callable[..., Any]:
    counted_at = 0

    def after_step(*_: Any) -> None:
        nonlocal counted_at
        if compiling():
            return
        slot = state.slot
        if not counted_at and not slot.steps and _only_makes_state():
            return
        # Two optimizers that follow one backward pass make one step.
        if slot.backwards_begun != counted_at or not counted_at:
            counted_at = slot.backwards_begun
            slot.optimizer_steps += 1
            slot.optimizer_steps_with_gradients += bool(counted_at)
            _observe(meter.step_ended)

    # Before torch 2.0 there is no such hook, and backward passes stand in for steps.
    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None)
    if register:
        register(after_step)
    return after_step


def _only_makes_state() -> bool:
    """Whether the optimizer is being stepped by torch.distributed.checkpoint, only to have a state to load into.

    That is no training step: start-up goes on after it.
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def _count_batches(
    state: ProbeState, meter: BatchMeter, torch: Any, compiling: Callable[[], bool]
) -> Callable[..., Any]:
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    original = iterator.__next__

    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        if compiling():
            return original(self)
        state.check_allocations()
        state.slot.loader_workers = getattr(self, "_num_workers", 0)
        state.in_loader = True
        try:
            batch = original(self)
        finally:
            state.in_loader = False
        _observe(meter.batch_taken, self, batch)
        state.slot.batches += 1
        return batch

    iterator.__next__ = next_batch
    return next_batch
