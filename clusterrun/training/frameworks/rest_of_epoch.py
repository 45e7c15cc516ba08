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

from clusterrun.training.ddp.collectives import default_device, gather_texts
from clusterrun.training.frameworks.integration import rank, world_size

Indices = list[Any]  # of one batch
_MOST_SAMPLES = 20_000_000  # in an epoch, over all ranks: each of them holds the whole list during a save


def fixed_batch_size(loader: object) -> int | None:
    """The size of the loader's batches. None where they vary in size, or the loader doesn't make them."""
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


class RecordedBatches:
    """Stands in for a loader's batch sampler, and knows the batches of the epoch under way."""

    def __init__(self, loader: DataLoader[Any], job_size: int | None) -> None:
        self._inner: Any = loader.batch_sampler
        self._fixed_size = fixed_batch_size(loader)
        self._size = self._fixed_size or job_size
        self.epoch: list[Indices] = []
        self._skip: int | None = None

    @classmethod
    def install(cls, loader: object, job_size: int | None) -> RecordedBatches | None:
        """Put a recorder into `loader`, and return it. None if the loader draws no lists of indices, or too many."""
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

    def __iter__(self) -> Iterator[Indices]:
        # A generator, because a loader with workers calls this twice and reads only the second.
        skip = self._skip
        self._skip = None
        if skip is None:
            self.epoch = [list(batch) for batch in self._inner]
        yield from self.epoch[skip:]

    def go_on(self, done: int, rest: list[Indices]) -> None:
        """Make the next epoch count `done` batches as read already, and then yield `rest`."""
        self.epoch = [[]] * done + rest
        self._skip = done

    def dump(self, done: int, end: int | None = None) -> str:
        """The batches that all ranks have left after `done`, as JSON. All ranks must call this.

        It is empty if the indices are not plain values.
        """
        try:
            own = json.dumps(self.epoch[done:end], default=operator.index, separators=(",", ":"))
        except TypeError:
            own = ""
        ranks = gather_texts(own, default_device()) if world_size() > 1 else [own]
        return f'{{"size":{json.dumps(self._size)},"ranks":[{",".join(ranks)}]}}' if all(ranks) else ""

    def load(self, dumped: str) -> list[Indices]:
        """This rank's share of what `dump` returned, cut to the present batch size."""
        saved = json.loads(dumped)
        in_order = [batch for turn in itertools.zip_longest(*saved["ranks"]) for batch in turn if batch]
        pieces = [piece for batch in in_order for piece in _cut(batch, self._pieces(batch, saved["size"]))]
        return _even_out(pieces, world_size())[rank() :: world_size()]

    def _pieces(self, batch: Indices, old_size: int | None) -> int:
        if self._fixed_size:
            return math.ceil(len(batch) / self._fixed_size)
        return min(len(batch), math.ceil(old_size / self._size)) if old_size and self._size else 1


def _samples(batch_sampler: Any) -> float:
    """About how many samples an epoch has, or infinity if that is unknown.

    A BatchSampler has `__len__` even where its sampler has none, and then it may never end.
    """
    try:
        return len(batch_sampler) * (getattr(batch_sampler, "batch_size", None) or 1)
    except (TypeError, NotImplementedError):
        return math.inf


def _cut(batch: Indices, pieces: int) -> list[Indices]:
    return [batch[len(batch) * n // pieces : len(batch) * (n + 1) // pieces] for n in range(pieces)]


def _even_out(batches: list[Indices], ranks: int) -> list[Indices]:
    """Split batches until every rank has equally many, since a rank with fewer would hang the others.

    A sample is repeated only where all batches are single samples.
    """
    while len(batches) % ranks:
        place = max(range(len(batches)), key=lambda n: (len(batches[n]), n))
        batch = batches[place]
        batches[place : place + 1] = _cut(batch, 2) if len(batch) > 1 else [batch, batch]
    return batches
