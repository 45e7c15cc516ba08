"""Which samples make each step. A function of the seed, the epoch and the effective batch; it reads no data.

`DataOrder` arranges an epoch's samples, `epoch.py` cuts them into steps, and `batching.py` splits a rank's share into
micro-batches. A checkpoint stores only a `Position`. Since a shrink keeps the effective batch, every step has the same
samples after it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch

from clusterrun.training import seeds
from clusterrun.training.data.batching import Batching, Cut
from clusterrun.training.data.epoch import Epoch

ORDERS = ("shuffle", "ascending", "descending", "bucketed")
LAST_BATCHES = ("keep", "drop", "fill")
_MOST_BUCKETS = 32
_SMALLEST_BUCKET = 64  # with fewer, the same samples would share a batch in every epoch
_QUANTILE_SAMPLES = 100_000
_PIECE = 2**16  # samples that stay in the processor's cache

Lengths = Sequence[float] | torch.Tensor


@dataclass(frozen=True)
class Position:
    """How far training has come through the data."""

    epoch: int = 0
    # The steps taken in this epoch: one entry, unless the effective batch changed on the way.
    taken: tuple[tuple[Cut, int], ...] = ()

    def to_plain(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "taken": [[*astuple(cut), steps] for cut, steps in self.taken]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Position:
        return cls(plain["epoch"], tuple((Cut(*cut), steps) for *cut, steps in plain["taken"]))


@dataclass(frozen=True)
class PlannedStep:
    """One rank's part in one optimizer step."""

    epoch: int
    micro_batches: list[list[int]]  # none, on a rank that a short step does not reach
    samples: int  # over all ranks
    in_lockstep: bool  # throughout this epoch, all ranks have equally many micro-batches
    after: Position
    epoch_steps: int

    def steps_after(self, epochs: int) -> int:
        """The steps from this one to the end of training, if later epochs have as many steps as this one."""
        in_epoch = 0 if self.ends_epoch else self.epoch_steps - sum(steps for _, steps in self.after.taken)
        return in_epoch + (epochs - self.epoch - 1) * self.epoch_steps

    @property
    def ends_epoch(self) -> bool:
        return self.after.epoch != self.epoch


class DataOrder:
    def __init__(
        self,
        samples: int,
        *,
        seed: int = 0,
        order: str = "shuffle",
        lengths: Lengths | None = None,
        last: str = "keep",
    ) -> None:
        if samples < 1:
            raise ValueError("The data set is empty.")
        for name, value, choices in ("order", order, ORDERS), ("last", last, LAST_BATCHES):
            if value not in choices:
                raise ValueError(f"{name} is {value!r}, but must be one of: {', '.join(choices)}.")
        if lengths is None and order != "shuffle":
            raise ValueError(f"order={order!r} needs `lengths`, one for each sample.")
        self._samples = samples
        self._seed = int(seed)
        self._order = order
        self._last = last
        self._lengths = None if lengths is None else checked_lengths(lengths, samples)
        self._by_length: torch.Tensor | None = None

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides the order. A position means the same samples only while this stays the same."""
        identity = {"samples": self._samples, "seed": self._seed, "order": self._order, "last": self._last}
        if self._lengths is not None:
            bits = self._lengths.view(torch.int32)
            # Sums of whole numbers are exact on any machine; the strides notice a change of order.
            sums = (sum(int(piece.sum()) for piece in bits[::stride].split(_PIECE)) for stride in (1, 2, 3, 7))
            identity["lengths"] = seeds.derive(*sums)
        return identity

    def steps(self, batching: Batching, rank: int, start: Position) -> Iterator[PlannedStep]:
        """The rest of the epoch that `start` is in."""
        epoch, earlier, done = self._resume(batching, start)
        in_lockstep = epoch.in_lockstep(batching)
        epoch_steps = len(epoch) + sum(steps for _, steps in earlier)
        for index in range(done, len(epoch)):
            after = Position(start.epoch, (*earlier, (batching.cut, index + 1)))
            if index + 1 == len(epoch):
                after = Position(start.epoch + 1)
            micro_batches, samples = epoch.micro_batches(index, batching, rank)
            yield PlannedStep(start.epoch, micro_batches, samples, in_lockstep, after, epoch_steps)

    def steps_left(self, batching: Batching, start: Position) -> int:
        epoch, _, done = self._resume(batching, start)
        return len(epoch) - done

    def _resume(self, batching: Batching, start: Position) -> tuple[Epoch, tuple[tuple[Cut, int], ...], int]:
        """The rest of the epoch as it is cut now, the steps taken under earlier cuts, and those under this one."""
        if batching.budget and self._lengths is None:
            raise ValueError("budget=True needs `lengths`, one for each sample.")
        earlier = start.taken
        done = 0
        if earlier and earlier[-1][0] == batching.cut:
            done = earlier[-1][1]
            earlier = earlier[:-1]
        whole = left = self._arrange(start.epoch)
        for cut, steps in earlier:
            left = self._cut(left, whole, cut, start.epoch).left_after(steps)
        epoch = self._cut(left, whole, batching.cut, start.epoch)
        if not len(epoch) and not start.taken:
            raise ValueError(
                f"last='drop' leaves no step: {self._samples} samples don't fill one batch of "
                f"{batching.cut.effective}. Use last='keep', or a smaller batch."
            )
        return epoch, earlier, done

    def _cut(self, left: torch.Tensor, whole: torch.Tensor, cut: Cut, epoch: int) -> Epoch:
        return Epoch(
            left,
            whole,
            self._lengths,
            cut,
            last=self._last,
            shuffle_steps=self._order == "bucketed",
            seed=seeds.derive(self._seed, epoch),
        )

    def _arrange(self, epoch: int) -> torch.Tensor:
        if self._lengths is not None and self._order in ("ascending", "descending"):
            if self._by_length is None:
                self._by_length = sorted_by_length(self._lengths)
            return self._by_length if self._order == "ascending" else self._by_length.flip(0)
        generator = seeds.generator(self._seed, epoch, "order")
        kind = torch.int32 if self._samples < 2**31 else torch.int64
        shuffled = torch.randperm(self._samples, generator=generator, dtype=kind)
        if self._lengths is None or self._order == "shuffle":
            return shuffled
        if self._by_length is None:
            self._by_length = _buckets(self._lengths)
        return _grouped(shuffled, self._by_length.index_select(0, shuffled))


def checked_lengths(lengths: Lengths, samples: int) -> torch.Tensor:
    checked = torch.as_tensor(lengths, dtype=torch.float32, device="cpu").contiguous()
    if checked.shape != (samples,):
        raise ValueError(f"`lengths` has shape {tuple(checked.shape)}, but there are {samples} samples.")
    if samples and not 0 <= float(checked.min()) <= float(checked.max()) < float("inf"):
        index = int((~checked.isfinite() | (checked < 0)).nonzero()[0])
        raise ValueError(f"lengths[{index}] is {float(checked[index])}, but a length is finite and not negative.")
    return checked


def sorted_by_length(lengths: torch.Tensor) -> torch.Tensor:
    # Floats that aren't negative sort as their bits do, and torch sorts integers several times faster.
    return lengths.view(torch.int32).argsort(stable=True)


def _grouped(samples: torch.Tensor, buckets: torch.Tensor) -> torch.Tensor:
    """`samples[buckets.argsort(stable=True)]`, in a third of the time."""
    pieces = [
        piece.index_select(0, keys.argsort(stable=True)).split(keys.bincount(minlength=_MOST_BUCKETS).tolist())
        for piece, keys in zip(samples.split(_PIECE), buckets.split(_PIECE), strict=True)
    ]
    return torch.cat([part for bucket in zip(*pieces, strict=True) for part in bucket])


def _buckets(lengths: torch.Tensor) -> torch.Tensor:
    """Each sample's bucket; the buckets hold about equally many."""
    some = lengths[:: 1 + len(lengths) // _QUANTILE_SAMPLES].sort().values
    count = min(_MOST_BUCKETS, 1 + len(lengths) // _SMALLEST_BUCKET)
    limits = some[torch.arange(1, count) * len(some) // count]
    buckets = torch.empty_like(lengths, dtype=torch.uint8)
    # torch.bucketize, at twice the speed: comparisons need no branch.
    for piece, found in zip(lengths.split(_PIECE), buckets.split(_PIECE), strict=True):
        passed = torch.zeros_like(piece)
        above = torch.empty_like(piece)
        for limit in limits:
            passed += torch.gt(piece, limit, out=above)
        found.copy_(passed)
    return buckets
