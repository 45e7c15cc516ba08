"""From a saved position in 10 million utterances to the first batch of indices, on one of 64 ranks."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.results import Figure
from clusterrun.training.data.batching import Batching
from clusterrun.training.data.order import DataOrder, Position

UTTERANCES, RANKS = 10_000_000, 64
ORDERS = {
    "shuffled, 32 to a batch": ("shuffle", Batching(32, world_size=RANKS)),
    "bucketed, 200 s to a batch": ("bucketed", Batching(200, world_size=RANKS, budget=True)),
    "sorted, 200 s to a batch": ("descending", Batching(200, world_size=RANKS, budget=True)),
}


def measure(_folder: Path, repeats: int) -> Iterator[Figure]:
    torch.set_num_threads(1)
    lengths = 1 + 19 * torch.rand(UTTERANCES, generator=torch.Generator().manual_seed(0))
    for name, (order, batching) in ORDERS.items():
        options = {"order": order, "lengths": lengths if batching.budget else None}
        steps = DataOrder(UTTERANCES, **options).steps_left(batching, Position(3))
        seconds = []
        for done in (1, steps // 2, steps - 1) * repeats:
            began = time.perf_counter()
            data = DataOrder(UTTERANCES, **options)
            assert data.identity  # a resume compares it with the checkpoint's
            next(data.steps(batching, 0, Position(3, ((batching.cut, done),))))
            seconds.append(time.perf_counter() - began)
        yield Figure("Resuming in 10 million utterances", name, seconds, "s", 2, "at an epoch's start, middle and end")
