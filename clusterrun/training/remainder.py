"""The rest of an epoch, kept in a framework's checkpoint as the batches that no optimizer step has used yet.

A count of batches, which is all that SpeechBrain and Lightning keep, means other samples at another batch size, and
can't be scaled where batches are filled by duration.
"""

from __future__ import annotations

import itertools
import json
import math
import operator
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .liaison import rank, world_size
from .messages import default_device, gather_texts

Batch = list[Any]  # of the dataset's indices
_MOST_SAMPLES = 20_000_000  # in an epoch, over all ranks: each of them holds the whole list during a save


def fixed_batch_size(loader: object) -> int | None:
    """None where batches vary in size, or the loader doesn't make them."""
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


class RecordedBatches:
    """Stands in for a loader's batch sampler, and knows the batches of the epoch under way."""

    def __init__(self, loader: DataLoader[Any], job_size: int | None) -> None:
        self._inner: Any = loader.batch_sampler
        self._fixed_size = fixed_batch_size(loader)
        self._size = self._fixed_size or job_size
        self.epoch: list[Batch] = []
        self._skip: int | None = None

    @classmethod
    def install(cls, loader: object, job_size: int | None) -> RecordedBatches | None:
        """None for a loader that draws no lists of indices, or too many."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        if isinstance(loader.batch_sampler, cls):
            return loader.batch_sampler
        if hasattr(loader, "load_state_dict") or _samples(loader.batch_sampler) * world_size() > _MOST_SAMPLES:
            return None
        recorded = cls(loader, job_size)
        vars(loader).update(batch_sampler=recorded, _iterator=None)  # DataLoader refuses a plain assignment
        return recorded

    def __getattr__(self, name: str) -> Any:
        """The program and the framework look here for `set_epoch`, `sampler` and the like."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, because a loader with workers calls this twice and reads only the second.
        skip, self._skip = self._skip, None
        if skip is None:
            self.epoch = [list(batch) for batch in self._inner]
        yield from self.epoch[skip:]

    def go_on(self, done: int, rest: list[Batch]) -> None:
        """The next epoch to begin is one that has had `done` batches, and ends with `rest`."""
        self.epoch, self._skip = [[]] * done + rest, done

    def dump(self, done: int, end: int | None = None) -> str:
        """A collective: what all ranks have left after `done` batches. Empty if the indices are no plain values."""
        try:
            own = json.dumps(self.epoch[done:end], default=operator.index, separators=(",", ":"))
        except TypeError:
            own = ""
        ranks = gather_texts(own, default_device()) if world_size() > 1 else [own]
        return f'{{"size":{json.dumps(self._size)},"ranks":[{",".join(ranks)}]}}' if all(ranks) else ""

    def load(self, dumped: str) -> list[Batch]:
        """This rank's share, cut to today's batch size."""
        saved = json.loads(dumped)
        in_order = [batch for turn in itertools.zip_longest(*saved["ranks"]) for batch in turn if batch]
        pieces = [piece for batch in in_order for piece in _cut(batch, self._pieces(batch, saved["size"]))]
        return _even_out(pieces, world_size())[rank() :: world_size()]

    def _pieces(self, batch: Batch, old_size: int | None) -> int:
        if self._fixed_size:
            return math.ceil(len(batch) / self._fixed_size)
        return min(len(batch), math.ceil(old_size / self._size)) if old_size and self._size else 1


def _samples(batch_sampler: Any) -> float:
    """At least this many. A BatchSampler has `__len__` even where its sampler has none, and may never end."""
    try:
        return len(batch_sampler) * (getattr(batch_sampler, "batch_size", None) or 1)
    except (TypeError, NotImplementedError):
        return math.inf


def _cut(batch: Batch, pieces: int) -> list[Batch]:
    return [batch[len(batch) * n // pieces : len(batch) * (n + 1) // pieces] for n in range(pieces)]


def _even_out(batches: list[Batch], ranks: int) -> list[Batch]:
    """A rank with a batch fewer would hang the others. Only where all batches are single samples is one repeated."""
    while len(batches) % ranks:
        place = max(range(len(batches)), key=lambda n: (len(batches[n]), n))
        batch = batches[place]
        batches[place : place + 1] = _cut(batch, 2) if len(batch) > 1 else [batch, batch]
    return batches
