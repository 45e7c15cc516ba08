"""Count steps in the program's torch.

Only calls that happen about once a step are wrapped. Forward passes are left to the sampler: a hook that stayed on them
would run for every layer, and torch.compile would have to trace it.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable

from ..divergence import guard
from ..failures import oom
from ..imports import after_import
from ..peers import groups
from ..restarts import checkpoint_files
from ..restarts.batches import BatchMeter
from ..restarts.first_step import FirstStep
from ..state import ProbeState
from . import step_span, training_loop
from .graphs import Graphs
from .loaders import Loaders


def install_when_torch_loads(state: ProbeState) -> None:
    def install() -> None:
        try:
            _install(state, sys.modules["torch"])
        except Exception as error:
            state.stand_aside(error)

    after_import("torch", install)


class _Watchers:
    """Those whom the hooks tell of each batch, backward pass and step."""

    def __init__(self, state: ProbeState, torch: Any) -> None:
        self.state = state
        self.compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
        self.meter = BatchMeter(state, torch)
        self.first_step = FirstStep(state, torch)
        self.span = step_span.StepSpan(state, torch)
        self.loaders = Loaders(state, torch, self.meter.describe)
        self.graphs = Graphs(state)

    def batch_taken(self, iterator: Any, batch: Any) -> None:
        self.span.between_passes()
        self.meter.batch_taken(iterator, batch)
        self.loaders.batch_taken(iterator, batch)

    def no_batch(self, iterator: Any, error: Exception) -> None:
        if type(error) is StopIteration:
            self.meter.loader_ended(iterator)
        self.loaders.no_batch(iterator, error)

    def before_step(self, optimizer: Any) -> None:
        try:
            self.first_step.before_step(optimizer)
        finally:
            self.state.weight_guard.before_step(optimizer)

    def step_ended(self) -> None:
        self.span.step_ended()
        if self.state.slot.world_size > 1:
            self.state.slot.collectives_at_step = sum(groups.collectives_by_group().values())
        self.meter.step_ended()


def _install(state: ProbeState, torch: Any) -> None:
    watchers = _Watchers(state, torch)
    state.last_samples = watchers.loaders.last_samples
    loader_iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    hooks: list[Callable[..., Any]] = [
        *oom.watch(state, torch),
        *groups.install(state),
        _count_backwards(watchers, torch),
        _note_loaded_states(watchers.first_step, torch),
        *_count_optimizer_steps(watchers),
        _count_batches(watchers, loader_iterator),
        watchers.loaders.install(loader_iterator, _observe),
        *step_span.install(watchers.span, torch, _observe, watchers.compiling),
        *watchers.graphs.install(torch.cuda.CUDAGraph),
        *guard.install(state, torch, _observe, watchers.compiling),
        *checkpoint_files.install(state, torch),
        _only_makes_state,
        _observe,
    ]
    state.slot.sees_torch = True
    after_import("torch._dynamo", lambda: _hide_from_the_compiler(hooks))


def _hide_from_the_compiler(hooks: list[Callable[..., Any]]) -> None:
    """Keep Dynamo from compiling a hook that runs after a graph break, which would then count nothing."""
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    for hook in hooks if skip_code else ():
        skip_code(hook.__code__)  # type: ignore[misc]


def _count_backwards(watchers: _Watchers, torch: Any) -> Callable[..., Any]:
    state = watchers.state
    original = torch.autograd.backward

    def begin(caller: Any) -> None:
        state.training_calls = training_loop.calls_to(caller)
        watchers.loaders.backward_begins()

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing calls backward inside backward.
        if watchers.compiling() or state.in_backward:
            return original(*args, **kwargs)
        if not state.is_open:
            state.open()
        # The sampler finds the rank too, but a rank may die before the next sample.
        if not state.slot.backwards_begun:
            state.find_rank()
        _observe(begin, sys._getframe(1))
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
        _observe(watchers.span.backward_ended)
        return result

    torch.autograd.backward = backward
    return backward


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


def _count_optimizer_steps(watchers: _Watchers) -> list[Callable[..., Any]]:
    state = watchers.state
    counted_at = 0  # backward passes
    in_this_step: set[int] = set()  # the optimizers that have stepped

    def before_step(optimizer: Any, *_: Any) -> None:
        if not watchers.compiling():
            state.in_optimizer = True
            _observe(watchers.before_step, optimizer)

    def after_step(optimizer: Any, *_: Any) -> None:
        nonlocal counted_at
        if watchers.compiling():
            return
        slot = state.slot
        # A subclass's step that calls its parent's ends twice in a row.
        steps_again = state.in_optimizer and id(optimizer) in in_this_step
        state.in_optimizer = False
        if watchers.graphs.takes_the_step() or (not counted_at and not slot.steps and _only_makes_state()):
            return
        # Two optimizers that follow one backward pass make one step. One that steps again has had its gradients in a
        # way that no hook sees: from a graph's replay, or straight from autograd's engine.
        if slot.backwards_begun != counted_at or steps_again or not in_this_step:
            counted_at = slot.backwards_begun
            in_this_step.clear()
            slot.optimizer_steps += 1
            slot.optimizer_steps_with_gradients += bool(counted_at)
            _observe(watchers.step_ended)
        in_this_step.add(id(optimizer))

    # Before torch 2.0 there are no such hooks, and backward passes stand in for steps.
    optimizers: Any = sys.modules.get("torch.optim.optimizer")
    if hasattr(optimizers, "register_optimizer_step_post_hook"):
        optimizers.register_optimizer_step_pre_hook(before_step)
        optimizers.register_optimizer_step_post_hook(after_step)
    return [before_step, after_step]


def _only_makes_state() -> bool:
    """Whether the optimizer is being stepped by torch.distributed.checkpoint, only to have a state to load into.

    That is no training step: start-up goes on after it.
    """
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def _count_batches(watchers: _Watchers, iterator_class: Any) -> Callable[..., Any]:
    state = watchers.state
    original = iterator_class.__next__

    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        if watchers.compiling():
            return original(self)
        state.slot.loader_workers = getattr(self, "_num_workers", 0)
        state.slot.batches_asked += 1
        state.slot.step_entered_plus_one = 0
        state.in_loader = True
        try:
            batch = original(self)
        except Exception as error:
            _observe(watchers.no_batch, self, error)
            raise
        finally:
            state.in_loader = False
        _observe(watchers.batch_taken, self, batch)
        state.slot.batches += 1
        return batch

    iterator_class.__next__ = next_batch
    return next_batch
