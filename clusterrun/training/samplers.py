"""Loop's data order as batch samplers, for a plain DataLoader."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from clusterrun.training.data.batching import Batching
from clusterrun.training.data.epoch import pack
from clusterrun.training.data.order import DataOrder, Lengths, PlannedStep, Position, checked_lengths, sorted_by_length


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]
    scale: float  # multiply a mean loss by this, and DDP's average is the mean over the step's samples
    ends_step: bool


class TrainingSampler(Sampler[list[int]]):
    """Yields this rank's micro-batches for one epoch. Every rank has at least one in every step.

    A DataLoader reads ahead, so the sampler can't know how far training has come: call `advance` after each step.
    """

    def __init__(
        self,
        samples: int,
        batch_size: int,
        *,
        accumulation: int = 1,
        seed: int = 0,
        order: str = "shuffle",
        lengths: Lengths | None = None,
        budget: bool = False,
        last: str = "keep",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._rank, world_size = _rank_and_world_size(rank, world_size)
        self._batching = Batching(batch_size, accumulation, world_size, budget=budget, reach_every_rank=True)
        self._order = DataOrder(samples, seed=seed, order=order, lengths=lengths, last=last)
        self._position = Position()
        self._untaken: Iterator[PlannedStep] = self._steps()

    @property
    def epoch(self) -> int:
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless the sampler is already in it."""
        if epoch != self.epoch:
            self._go_to(Position(epoch))

    def advance(self) -> None:
        """Say that one more optimizer step is done."""
        step = next(self._untaken, None)
        if step is None:
            raise RuntimeError(f"advance() was called, but epoch {self.epoch} has no step left.")
        if step.ends_epoch:
            self._go_to(step.after)
        self._position = step.after

    def micro_batches(self) -> Iterator[MicroBatch]:
        """What iterating yields, with what accumulation needs to know: zip it with the DataLoader."""
        return (
            MicroBatch(
                indices, len(indices) * self._batching.world_size / step.samples, number == len(step.micro_batches)
            )
            for step in self._steps()
            for number, indices in enumerate(step.micro_batches, start=1)
        )

    def __iter__(self) -> Iterator[list[int]]:
        return (micro_batch.indices for micro_batch in self.micro_batches())

    def __len__(self) -> int:
        if self._batching.accumulation == 1:
            return self._order.steps_left(self._batching, self._position)
        return sum(len(step.micro_batches) for step in self._steps())

    def state_dict(self) -> dict[str, Any]:
        return {"order": self._order.identity, "position": self._position.to_plain()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        position = Position.from_plain(state["position"])
        if position.taken and state["order"] != self._order.identity:
            raise ValueError(f"The state is from within an epoch of {state['order']}, not {self._order.identity}.")
        self._go_to(position)

    def _go_to(self, position: Position) -> None:
        self._position = position
        self._untaken = self._steps()

    def _steps(self) -> Iterator[PlannedStep]:
        return self._order.steps(self._batching, self._rank, self._position)


class EvaluationSampler(Sampler[list[int]]):
    """Yields this rank's batches. Each sample is in exactly one, on one rank, so some ranks may have fewer.

    With `lengths`, the longest samples come first: there is little padding, and what won't fit fails at once.
    """

    def __init__(
        self,
        samples: int,
        batch_size: float,
        *,
        lengths: Lengths | None = None,
        budget: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if batch_size <= 0 or (not budget and batch_size != int(batch_size)):
            raise ValueError(f"batch_size is {batch_size!r}, but must be a whole number, 1 or more.")
        if budget and lengths is None:
            raise ValueError("budget=True needs `lengths`, one for each sample.")
        rank, world_size = _rank_and_world_size(rank, world_size)
        checked = None if lengths is None else checked_lengths(lengths, samples)
        order = torch.arange(samples) if checked is None else sorted_by_length(checked).flip(0)
        self._share = order[rank::world_size]
        if budget and checked is not None:
            self._edges = pack(checked[self._share], batch_size).tolist()
        else:
            self._edges = [*range(0, len(self._share), int(batch_size)), len(self._share)]

    def __iter__(self) -> Iterator[list[int]]:
        return (self._share[start:end].tolist() for start, end in pairwise(self._edges))

    def __len__(self) -> int:
        return len(self._edges) - 1


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size: as given, or else from the process group, or else from the environment."""
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    if world_size is None:
        world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}, but must be from 0 to {world_size - 1}.")
    return rank, world_size
