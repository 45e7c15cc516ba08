"""Has a loader cut its batches, and weights each part's backward pass."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.utils.data import DataLoader

from ..patches import Patches
from ..ranks import Ranks
from . import losses
from .parts import CuttingCollate, Part

RECORDED_READINGS = 4  # the fit's first, so that a later attempt can compare its parts with whole batches
_MOST_READINGS = 64
_NOT_EXACT = "Each step keeps its samples, but cutting changes this program's numbers: {}."


class Cutter:
    def __init__(self, ranks: Ranks) -> None:
        self.parts = 1
        self.obstacle = ""  # why this program's batches can't be cut, and what to do instead
        self.readings: list[list[losses.Term]] = []  # also from earlier attempts
        self._ranks = ranks
        self.least_samples = 1
        self._uncut_readings_left = RECORDED_READINGS
        self._told: set[str] = set()

    @property
    def cuts(self) -> bool:
        return self.parts > 1 and not self.obstacle

    @property
    def loss_is_summed(self) -> bool:
        return bool(self.readings) and losses.is_summed(self.readings[-1])

    def look_at(self, model: torch.nn.Module) -> None:
        layers = list(model.modules())
        if any(isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) for layer in layers):
            self.least_samples = 2  # BatchNorm refuses a single value
            self._say_inexact("BatchNorm now takes its statistics over each part")
        if any(getattr(layer, "norm_type", None) in ("global", "batch") for layer in layers):
            self._say_inexact("InputNormalization now updates its statistics after each part")

    def can_cut(self, loader: Any) -> bool:
        """Only a DataLoader that collates lists of samples has a place to cut them."""
        return isinstance(loader, DataLoader) and loader.batch_sampler is not None

    def cut(self, loader: Any, patches: Patches) -> None:
        """Iterators that the loader makes while `patches` last will yield `Parts`."""
        if self.cuts and self.can_cut(loader):
            patches.set(loader, "collate_fn", CuttingCollate(loader.collate_fn, self.parts, self.least_samples))

    def may_cut_validation(self, option: str, *, adds_up_sums: bool = False) -> bool:
        """Only where the loss of a batch can be had from those of its parts. `option` sets the validation's batch."""
        why = losses.why_inexact(self.readings)
        if self.cuts and (why or (self.loss_is_summed and not adds_up_sums)):
            self._tell(
                f"Validation batches are not cut, as that would change their loss. If one doesn't fit, {option}."
            )
            return False
        return self.cuts

    @property
    def wants_a_reading(self) -> bool:
        return self._uncut_readings_left > 0 and len(self.readings) < RECORDED_READINGS

    def reading(self, whole: Part, accumulation: int, *args: Any, **kwargs: Any) -> ContextManager[Any]:
        """Around the passes of a batch that is not cut. The first few have their loss looked at, and nothing else."""
        is_wanted = self.wants_a_reading
        self._uncut_readings_left -= 1
        if not (is_wanted and whole.samples):
            return contextlib.nullcontext()
        return self.weighted(whole, accumulation, *args, **kwargs)

    @contextlib.contextmanager
    def weighted(
        self, part: Part, accumulation: int, whole_count: Any = None, *, presumed_summed: bool = False
    ) -> Iterator[list[float]]:
        """Within this, a backward pass counts for as much as the part does. Yields a list that holds that weight.

        `whole_count` is that of the samples or labels in the whole batch, by which the program may divide a sum.
        """
        weight = [1.0 if presumed_summed and part.share else part.share]
        nested = False

        def backward(original: Callable[..., None], loss: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal nested
            if nested or not isinstance(loss, torch.Tensor):  # activation checkpointing makes passes of its own
                return original(loss, *args, **kwargs)
            if part.share:
                terms = self._read(loss, part, accumulation, whole_count, presumed_summed)
                weight[0] = 1.0 if losses.is_summed(terms) else part.share
            nested = True
            try:
                return original(loss if weight[0] == 1 else loss * weight[0], *args, **kwargs)
            finally:
                nested = False

        with Patches() as patches:
            patches.wrap(torch.autograd, "backward", backward)
            yield weight

    def _read(
        self, loss: torch.Tensor, part: Part, accumulation: int, whole_count: Any, presumed_summed: bool
    ) -> list[losses.Term]:
        try:
            count = None if whole_count is None else float(torch.as_tensor(whole_count).flatten()[0])
            terms = losses.read(loss, losses.Batch(part.samples, accumulation, count, presumed_summed))
        except Exception:  # the graph's attributes are torch's private ones
            terms = [losses.Term(losses.UNKNOWN)]
        if presumed_summed:
            terms = [losses.Term(losses.SUM) if term.kind == losses.UNKNOWN else term for term in terms]
        if part.samples == 1 and self.readings:  # the mean of one value looks like its sum
            return self.readings[-1]
        if len(self.readings) < _MOST_READINGS and part.samples > 1:
            self.readings.append(terms)
            self._judge(terms)
        return terms

    def _judge(self, terms: list[losses.Term]) -> None:
        why = losses.why_inexact(self.readings)
        if why:
            self._say_inexact(why)
        elif self.cuts and all(term.kind == losses.UNKNOWN for term in terms):
            self._tell(
                "The form of the program's loss could not be seen. It is taken for a mean over the samples; if it is "
                "anything else, cutting changes the gradients."
            )

    def _say_inexact(self, why: str) -> None:
        if self.cuts:
            self._tell(_NOT_EXACT.format(why))

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._ranks.tell(text)
