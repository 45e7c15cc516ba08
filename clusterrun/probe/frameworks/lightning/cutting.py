"""Takes the parts of a batch through Lightning's training and validation steps, as one batch.

Lightning and the program's hooks for a batch's beginning and end are given the first part.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable

import torch

from ..cutting.cutter import Cutter
from ..cutting.parts import Part, parts_of, tensors_of
from ..integration import Integration
from ..patches import Patches
from . import state

_INSTEAD = "set batch.size, and give {batch_size} to the program's option for its batch size"


def obstacle(trainer: Any, loaders: list[Any], can_cut: Callable[[Any], bool]) -> str:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        return f"the program uses manual optimization; {_INSTEAD}"
    if state.shards(trainer):
        return f"the model is sharded; {_INSTEAD}, and {{accumulation}} to accumulate_grad_batches"
    takes_the_iterator = type(trainer.fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"
    is_plain = len(loaders) == 1 and trainer.fit_loop._combined_loader.iterables is loaders[0]
    if takes_the_iterator or not (is_plain and can_cut(loaders[0])):
        return f"its batches are not collated by one DataLoader; {_INSTEAD}"
    return ""


class BatchInParts:
    def __init__(self, trainer: Any, integration: Integration) -> None:
        self._trainer = trainer
        self._integration = integration
        self._cutter = integration.cutter
        self._parts: list[Part] = []
        self._whole = Part(None, 0, 1.0)
        self._tensors: list[tuple[int, int]] = []

    @property
    def passes(self) -> int:
        return len(self._parts) or 1

    def take(self, batch: Any, samples: int) -> Any:
        """A training batch has been fetched. Returns what Lightning is to go on with. All ranks must call this."""
        parts = parts_of(batch)
        self._parts = self._integration.batches.in_lockstep(parts) if parts else []
        self._whole = Part(None, samples, 1.0)
        return self._parts[0].batch if parts else batch

    def before_hooks(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Around the logger's `on_batch_start`, which comes just before the program's hooks of that name."""
        self._tensors = tensors_of(batch) if self._parts else []
        return original(batch, *args, **kwargs)

    def make_closure(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        accumulation = self._trainer.accumulate_grad_batches
        parts = self._parts
        closure = make(kwargs, optimizer, batch_idx)
        if not (parts or self._cutter.wants_a_reading):
            return closure
        # A second one: a closure that referred to itself would hold the batch until the garbage collector came.
        run_first = make(kwargs, optimizer, batch_idx).closure

        def run_whole(*args: Any, **options: Any) -> Any:
            with self._cutter.reading(self._whole, accumulation):
                return run_first(*args, **options)

        def run_part(number: int) -> Any:
            if not number:
                return run_first()
            later = make(type(kwargs)(kwargs, batch=self._prepared(parts[number].batch)), optimizer, batch_idx)
            later._zero_grad_fn = None
            return later.closure()

        def run_parts(*_: Any, **__: Any) -> Any:
            whole_count = sum(part.samples for part in parts if part.share)
            total: torch.Tensor | None = None
            first = None  # its outputs go with the batch that the hooks are given
            for number, part in enumerate(parts):
                unsynced = self._without_sync() if number < len(parts) - 1 else contextlib.nullcontext()
                with unsynced, self._cutter.weighted(part, accumulation, whole_count) as weight:
                    result = run_part(number)
                first = first or result
                if result.loss is not None:
                    total = result.loss * weight[0] + (0 if total is None else total)
            assert first is not None
            first.loss = total
            return first

        if parts and tensors_of(kwargs["batch"]) != self._tensors:
            self._integration.batches.refuse_to_cut(f"a hook `on_train_batch_start` changes the batch; {_INSTEAD}")
        closure.closure = run_parts if parts else run_whole
        return closure

    def _without_sync(self) -> Any:
        return getattr(self._trainer.strategy, "block_backward_sync", contextlib.nullcontext)()

    def _prepared(self, batch: Any) -> Any:
        """What Lightning has done to the first part: its precision, the program's hooks, and the device."""
        trainer = self._trainer
        batch = type(trainer.precision_plugin).convert_input(trainer.precision_plugin, batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        connector = trainer._logger_connector
        type(connector).on_batch_start(connector, batch)  # `log` weights by the batch's size
        return batch


def cut_evaluation(loop: Any, cutter: Cutter, patches: Patches) -> None:
    """Whenever this evaluation loop runs, its loaders cut their batches."""
    while_it_runs = Patches()

    def run_and_undo(run: Callable[[], Any]) -> Any:
        with while_it_runs:
            return run()

    def with_cutting_loaders(read: Callable[[Any], Any], loaders: Any) -> Any:
        """Only while Lightning reads them: a hook that takes a batch for itself gets a whole one."""
        with Patches() as for_now:
            if loaders is loop._combined_loader:
                for loader in {id(each): each for each in loaders.flattened}.values():
                    cutter.cut(loader, for_now)
            return read(loaders)

    def cut_and_reset(reset: Callable[[], None]) -> None:  # the loaders are there by now, and `reset` starts them
        trainer = loop.trainer
        step = getattr(trainer.lightning_module, "test_step" if trainer.testing else "validation_step")
        takes_the_iterator = "dataloader_iter" in inspect.signature(step).parameters
        if not takes_the_iterator and cutter.may_cut_validation("lower the program's validation batch size"):
            for name in "__iter__", "__next__":  # the second starts each loader but the first
                while_it_runs.wrap(type(loop._combined_loader), name, with_cutting_loaders)
        reset()

    patches.wrap(loop, "run", run_and_undo)
    patches.wrap(loop, "reset", cut_and_reset)
    patches.wrap(loop, "_evaluation_step", functools.partial(_evaluate_in_parts, loop))


def _evaluate_in_parts(loop: Any, step: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
    """Each part is a batch of its own to the program's hooks, so that they see every sample, under the same index."""
    parts = parts_of(batch)
    if parts is None:
        return step(batch, *args, **kwargs)
    for number, part in enumerate(parts):
        if number:
            for counts in loop.batch_progress.total, loop.batch_progress.current:
                vars(counts).update({name: count - 1 for name, count in vars(counts).items()})
        step(part.batch, *args, **kwargs)
    return None
