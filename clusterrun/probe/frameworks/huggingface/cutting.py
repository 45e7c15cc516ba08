"""Takes the parts of a batch through the Trainer's `training_step`, as one batch."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterator

from ..cutting.parts import Part, parts_of
from ..integration import Integration
from ..patches import Patches
from . import state

_INSTEAD = (
    "set batch.size, and pass --per_device_train_batch_size {batch_size} --gradient_accumulation_steps {accumulation}"
)
_EVALUATION_OPTION = "lower --per_device_eval_batch_size"


def collating_loader(loader: Any) -> Any:
    """Accelerate's loader keeps the one that collates inside it."""
    return vars(loader).get("base_dataloader", loader) if hasattr(loader, "__dict__") else loader


def obstacle(trainer: Any, loader: Any, can_cut: bool) -> str:
    arguments = trainer.args
    if state.shards(trainer):
        return f"the model is sharded; {_INSTEAD}"
    if arguments.auto_find_batch_size:
        return f"auto_find_batch_size is on; turn it off, or {_INSTEAD}"
    if "lomo" in str(arguments.optim).lower():
        return f"its optimizer steps inside the backward pass; {_INSTEAD}"
    counts_tokens = arguments.include_num_input_tokens_seen not in (False, "no")
    if counts_tokens and not hasattr(trainer, "_track_num_input_tokens"):
        return f"this release counts the tokens of whole batches; {_INSTEAD}"
    if not can_cut or type(loader).__name__ == "DataLoaderDispatcher":
        return f"its batches are not collated on each rank by a DataLoader; {_INSTEAD}"
    return ""


class BatchInParts:
    def __init__(self, trainer: Any, integration: Integration) -> None:
        self._trainer = trainer
        self._integration = integration
        self._cutter = integration.cutter
        self._batches_in_the_step = 1
        self._collate: Any = None

    def cut(self, loader: Any, patches: Patches) -> None:
        self._cutter.cut(loader, patches)
        self._collate = loader.collate_fn
        self._collate.cuts = False
        patches.wrap(self._trainer, "floating_point_ops", lambda count, batch: sum(map(count, _pieces(batch))))
        if hasattr(self._trainer, "_track_num_input_tokens"):
            patches.wrap(self._trainer, "_track_num_input_tokens", self._track_tokens)

    def fetch(self, get_batch_samples: Callable[..., Any], batches: Iterator[Any], count: int, *args: Any) -> Any:
        """The Trainer counts the step's labels over all its parts, and is then given the batches whole."""
        if self._collate is not None:
            with Patches() as patches:
                patches.set(self._collate, "cuts", True)  # a callback that reads the loader gets whole batches
                whole = [batch for _, batch in zip(range(count), batches)]
            pieces = [piece for batch in whole for piece in _pieces(batch)]
            labels = get_batch_samples(iter(pieces), len(pieces), *args)[1]
        else:
            whole, labels = get_batch_samples(batches, count, *args)
        self._batches_in_the_step = len(whole)
        return whole, labels

    def train(self, training_step: Callable[..., Any], model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        labels = args[0] if args else kwargs.get("num_items_in_batch")
        # Given the step's count of labels, a model divides its sum by that. Some take the count and ignore it.
        is_a_share = labels is not None and bool(
            getattr(trainer, "model_accepts_loss_kwargs", False) or getattr(trainer, "compute_loss_func", None)
        )
        parts = parts_of(batch)
        if parts is None:
            whole = Part(batch, _samples_in(batch), 1.0)
            with self._cutter.reading(whole, self._batches_in_the_step, labels, presumed_summed=is_a_share):
                return training_step(model, batch, *args, **kwargs)
        parts = self._integration.batches.in_lockstep(parts)
        total = 0.0
        for number, part in enumerate(parts, start=1):
            unsynced = trainer.accelerator.no_sync(model) if number < len(parts) else contextlib.nullcontext()
            weighted = self._cutter.weighted(part, self._batches_in_the_step, labels, presumed_summed=is_a_share)
            with unsynced, weighted as weight:
                loss = training_step(model, part.batch.copy() if not part.share else part.batch, *args, **kwargs)
            total = total + loss * weight[0]
        return total

    def _track_tokens(self, track: Callable[[Any], None], batch: Any) -> None:
        parts = parts_of(batch)
        if parts is None:
            return track(batch)
        for part in self._integration.batches.in_lockstep(parts):  # each call is a collective
            track(part.batch if part.share else {name: value[:0] for name, value in part.batch.items()})
        return None

    def cut_evaluation(self, patches: Patches) -> None:
        """The Trainer gathers its metrics by the sample, so here a smaller batch does what parts would."""
        arguments = self._trainer.args
        if self._cutter.may_cut_validation(_EVALUATION_OPTION):
            size = math.ceil(arguments.per_device_eval_batch_size / self._cutter.parts)
            patches.set(arguments, "per_device_eval_batch_size", size)


def _pieces(batch: Any) -> list[Any]:
    parts = parts_of(batch)
    return [batch] if parts is None else [part.batch for part in parts]


def _samples_in(batch: Any) -> int:
    try:
        return len(batch["labels"] if "labels" in batch else next(iter(batch.values())))
    except (TypeError, AttributeError, StopIteration):
        return 0
