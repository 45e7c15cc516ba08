"""A batch in parts. They are collated each on its own, in the loader, so each is padded only as far as it needs."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from torch.utils.data._utils.pin_memory import pin_memory

from ...divergence.finite_values import tensors_in
from ..rest_of_epoch import cut_evenly


class Part(NamedTuple):
    batch: Any
    samples: int
    share: float  # of the whole batch's samples; 0 for a filler, which only keeps a rank in step with the others


class Parts:
    """No list or tuple, so that the frameworks pass it on as it is."""

    def __init__(self, parts: list[Part]) -> None:
        self.clusterrun_parts = parts  # by this name, every copy of the probe knows it

    def pin_memory(self) -> Parts:
        return Parts([part._replace(batch=pin_memory(part.batch)) for part in self.clusterrun_parts])


def parts_of(batch: Any) -> list[Part] | None:
    return batch.clusterrun_parts if isinstance(batch, Parts) else None


def tensors_of(batch: Any) -> list[tuple[int, int]]:
    """Which tensors a batch holds, and how often each was written to. It shows whether a hook has changed the batch."""
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for _, tensor in tensors_in(batch)]


class CuttingCollate:
    def __init__(self, collate: Callable[[Any], Any], parts: int, least_samples: int) -> None:
        self.__wrapped__ = collate
        self.cuts = True
        self._parts = parts
        self._least_samples = least_samples

    def __call__(self, samples: Any) -> Any:
        if not (self.cuts and isinstance(samples, list) and samples):  # or the data set makes whole batches itself
            return self.__wrapped__(samples)
        pieces = cut_evenly(samples, max(1, min(self._parts, len(samples) // self._least_samples)))
        return Parts([Part(self.__wrapped__(piece), len(piece), len(piece) / len(samples)) for piece in pieces])
