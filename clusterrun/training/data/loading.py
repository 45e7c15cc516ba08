"""Turn lists of indices into batches on the rank's device."""

from __future__ import annotations

import copy
import signal
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from clusterrun.training import seeds

Collate = Callable[[list[Any]], Any]
Request = tuple[list[int], int | None]  # indices, and the seed from which each sample's own is counted


def size_of(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise TypeError(
            f"Loop needs a data set with __len__ and __getitem__, to resume at an exact sample; "
            f"{type(dataset).__name__} is not one. Pass the data set itself, not a DataLoader or a stream."
        )
    return len(dataset)


class Loader:
    """One DataLoader for all of `requests`, so that its workers read ahead across the ends of epochs too."""

    def __init__(
        self,
        dataset: Any,
        requests: Iterable[Request],
        device: torch.device,
        collate_fn: Collate | None,
        num_workers: int,
    ) -> None:
        self._device = device
        loader = DataLoader(
            _Batches(dataset, collate_fn or default_collate),
            sampler=requests,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=num_workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_outlive_sigterm,
            generator=torch.Generator(),  # or it would draw from the program's
        )
        self._batches = iter(loader)

    def fetch(self) -> Any:
        batch = next(self._batches)
        return batch if self._device.type == "cpu" else moved(batch, self._device)

    def close(self) -> None:
        workers = getattr(self._batches, "_workers", [])
        if workers:
            self._batches._shutdown_workers()  # type: ignore[attr-defined]
        # Torch ends a stuck worker with SIGTERM, and Python would wait for it at exit.
        for worker in workers:
            if worker.is_alive():
                worker.kill()


class _Batches(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset = dataset
        self._collate = collate

    def __getitem__(self, request: Request) -> Any:
        indices, seed = request
        if seed is None:
            read_many = getattr(self._dataset, "__getitems__", None)
            return self._collate(read_many(indices) if read_many else [self._dataset[index] for index in indices])
        seeds.prepare()
        samples = []
        for index in indices:
            seeds.seed_host(seed + index)
            samples.append(self._dataset[index])
        return self._collate(samples)


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: moved(value, device) for key, value in batch.items()})
    elif isinstance(batch, (list, tuple)):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def _unchanged(batch: Any) -> Any:
    return batch


def _outlive_sigterm(_worker: int) -> None:
    """Make a loader worker ignore SIGTERM.

    SLURM signals every process of a job, and a worker that died would take its rank down before it has saved.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
