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
from .agent import Agent
from .imports import after_import


def install_when_torch_loads(agent: Agent) -> None:
    def install() -> None:
        try:
            _install(agent, sys.modules["torch"])
        except Exception as error:
            agent.stand_aside(error)

    if not agent.hooked:
        agent.hooked = True
        after_import("torch", install)


def _install(agent: Agent, torch: Any) -> None:
    oom.watch_device_errors(agent, torch)
    _check_before_waits(agent)
    compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
    hooks = [
        _count_backwards(agent, torch, compiling),
        _count_optimizer_steps(agent, compiling),
        _count_batches(agent, torch, compiling),
        _count_saves(agent, torch),
        _count_loads(agent, torch),
        _only_makes_state,
    ]
    after_import("torch._dynamo", lambda: _hide_from_the_compiler(hooks))


def _hide_from_the_compiler(hooks: list[Callable[..., Any]]) -> None:
    """Dynamo would compile a hook that runs after a graph break. Without this it is only uncounted there."""
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    for hook in hooks if skip_code else ():
        skip_code(hook.__code__)  # type: ignore[misc]


def _check_before_waits(agent: Agent) -> None:
    """A wait for an event, a queue or a future overwrites errno, just where a program that gave up goes next."""
    original = threading.Condition.wait

    @functools.wraps(original)
    def wait(self: threading.Condition, timeout: float | None = None) -> bool:
        agent.check_allocations()
        return original(self, timeout)

    threading.Condition.wait = wait  # type: ignore[method-assign]


def _count_backwards(agent: Agent, torch: Any, compiling: Callable[[], bool]) -> Callable[..., Any]:
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing calls backward inside backward.
        if compiling() or agent.in_backward:
            return original(*args, **kwargs)
        if not agent.is_open:
            agent.open()
        if not agent.slot.backwards_begun:  # or the steps of a rank that dies before a sample would count as another's
            agent.find_rank()
        agent.check_allocations()
        agent.thread = threading.get_ident()
        agent.in_backward = True
        agent.slot.backwards_begun += 1
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            if oom.is_oom(error):
                agent.saw_oom(oom.describe(error))
            raise
        finally:
            agent.in_backward = False
        agent.slot.backwards += 1
        return result

    torch.autograd.backward = backward
    return backward


def _count_optimizer_steps(agent: Agent, compiling: Callable[[], bool]) -> Callable[..., Any]:
    counted_at = 0

    def after_step(*_: Any) -> None:
        nonlocal counted_at
        if compiling():
            return
        slot = agent.slot
        if not slot.steps and _only_makes_state():
            return
        # Two optimizers that follow one backward pass make one step.
        if slot.backwards_begun != counted_at or not counted_at:
            counted_at = slot.backwards_begun
            slot.optimizer_steps += 1

    # Before torch 2.0 there is no such hook, and backward passes stand in for steps.
    register = getattr(sys.modules.get("torch.optim.optimizer"), "register_optimizer_step_post_hook", None)
    if register:
        register(after_step)
    return after_step


def _only_makes_state() -> bool:
    """torch.distributed.checkpoint steps a fresh optimizer to have a state to load into. Start-up goes on after it."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def _count_batches(agent: Agent, torch: Any, compiling: Callable[[], bool]) -> Callable[..., Any]:
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    original = iterator.__next__

    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        if compiling():
            return original(self)
        agent.check_allocations()
        agent.slot.loader_workers = getattr(self, "_num_workers", 0)
        batch = original(self)
        agent.slot.batches += 1
        return batch

    iterator.__next__ = next_batch
    return next_batch


def _count_saves(agent: Agent, torch: Any) -> Callable[..., Any]:
    """Saves and loads tell whether a restart carries on where the last attempt ended."""
    original = torch.save

    @functools.wraps(original)
    def save(*args: Any, **kwargs: Any) -> Any:
        agent.slot.saving += 1  # a planned stop waits for it
        try:
            result = original(*args, **kwargs)
        finally:
            agent.slot.saving -= 1
        agent.slot.saves += 1
        return result

    # Under both names, or pickle would refuse the function as "not the same object".
    torch.save = torch.serialization.save = save
    return save


def _count_loads(agent: Agent, torch: Any) -> Callable[..., Any]:
    original = torch.load

    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        agent.slot.loads += 1
        return result

    torch.load = torch.serialization.load = load
    return load
