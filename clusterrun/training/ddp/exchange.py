"""The one small message that the ranks exchange each step, beside their gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from clusterrun.probe.rescue.devices import wait_for_device
from clusterrun.training.ddp.group import Group

_WORD_BYTES = 8
_FRACTION = 2**32
_HEADER_WORDS = 6


@dataclass(frozen=True)
class Tally:
    """One rank's votes and weights in a step, or their sum over all ranks."""

    stop: int = 0
    save: int = 0
    passed: int = 0  # the program went by this step without touching it
    weighted: int = 0  # it gave weights of its own
    weight: float = 0.0


class Exchange:
    """Sums the ranks' tallies, and gives all of them rank 0's buffers, in one collective that runs behind backward.

    The message is of integers: the other ranks add zeros, so buffers of any type arrive bit for bit.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._finish_sum: Callable[[], None] = lambda: None
        self._own = Tally()
        self._lay_out([])

    def start(self, own: Tally, buffers: list[torch.Tensor]) -> None:
        self._own = own
        if self._group.size == 1:
            return
        if [(buffer.shape, buffer.dtype) for buffer in buffers] != self._layout:
            self._lay_out(buffers)
        if self._group.rank:
            self._message.zero_()
        else:
            _copy(self._views, buffers)
        header = [own.stop, own.save, own.passed, own.weighted, *divmod(round(own.weight * _FRACTION), _FRACTION)]
        self._header.copy_(torch.tensor(header, dtype=torch.int64, device="cpu"), non_blocking=True)
        self._finish_sum = self._group.start_sum(self._message)

    def finish(self, buffers: list[torch.Tensor]) -> Tally:
        if self._group.size == 1:
            return self._own
        self._finish_sum()
        # The host must not run on into the optimizer while the gradients' all-reduce may yet hang: its own part of
        # the state, such as Adam's step count, would be ahead of the device's, and neither could be rescued.
        wait_for_device(self._group.device)
        _copy(buffers, self._views)
        stop, save, passed, weighted, whole, fraction = self._header.tolist()
        return Tally(stop, save, passed, weighted, whole + fraction / _FRACTION)

    def _lay_out(self, buffers: list[torch.Tensor]) -> None:
        self._layout = [(buffer.shape, buffer.dtype) for buffer in buffers]
        sizes = [buffer.numel() * buffer.element_size() for buffer in buffers]
        # Pairs of words, so that the widest type is aligned too.
        words = [2 * -(-size // (2 * _WORD_BYTES)) for size in sizes]
        self._message = torch.zeros(_HEADER_WORDS + sum(words), dtype=torch.int64, device=self._group.device)
        self._header, *places = self._message.split([_HEADER_WORDS, *words])
        self._views = [
            place.view(buffer.dtype)[: buffer.numel()].view(buffer.shape)
            for place, buffer in zip(places, buffers, strict=True)
        ]


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        with torch.no_grad():
            # One by one on a GPU: older versions of torch get a fused copy of mixed types wrong.
            if targets[0].is_cpu:
                torch._foreach_copy_(targets, sources)
            else:
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source)
