"""One epoch's samples, cut into steps and dealt to the ranks."""

from __future__ import annotations

import array
from bisect import bisect_right
from itertools import islice

import torch

from clusterrun.training import seeds
from clusterrun.training.data.batching import Batching, Cut, split_evenly, split_within


class Epoch:
    """Cuts `samples` into runs. A run is a step where samples are counted, and one rank's share under a budget.

    `whole` is all of the epoch. `samples` is only its rest where the epoch was begun at another effective batch.
    """

    def __init__(
        self,
        samples: torch.Tensor,
        whole: torch.Tensor,
        lengths: torch.Tensor | None,
        cut: Cut,
        *,
        last: str,
        shuffle_steps: bool,
        seed: int,
    ) -> None:
        self._samples = samples
        self._whole = whole
        self._cut = cut
        self._seed = seed
        self._lengths = lengths if cut.shares else None
        self._runs_per_step = cut.shares or 1
        self._fills = last == "fill"
        self._shuffles_steps = shuffle_steps
        if self._lengths is None:
            edges = torch.cat([torch.arange(0, len(samples), cut.effective), torch.tensor([len(samples)])])
            full = len(samples) // cut.effective
        else:
            edges = pack(self._lengths.index_select(0, samples), cut.effective / self._runs_per_step)
            full = (len(edges) - 1) // self._runs_per_step
        self._full = full
        has_short = full * self._runs_per_step < len(edges) - 1
        self._steps = full + 1 if has_short and last != "drop" else full
        self._edges = self._spread(edges, cut.reach) if has_short and cut.reach and last == "keep" else edges
        # A short step stays last.
        self._sequence = torch.arange(self._steps)
        if shuffle_steps:
            self._sequence[:full] = torch.randperm(full, generator=seeds.generator(seed, "steps"))

    def __len__(self) -> int:
        return self._steps

    def micro_batches(self, index: int, batching: Batching, rank: int) -> tuple[list[list[int]], int]:
        """One rank's micro-batches in a step, and the number of samples that all ranks have in it."""
        step = int(self._sequence[index]) if self._shuffles_steps else index
        first = step * self._runs_per_step
        edges = self._edges[first : first + self._runs_per_step + 1].tolist()
        start = edges[0]
        end = edges[-1]
        fills = self._fills and step == self._full
        if self._lengths is None:
            samples = self._samples[start:end]
            if fills:
                samples = torch.cat([samples, self._others(samples, self._cut.effective - len(samples))])
            dealt = samples[rank :: batching.world_size].tolist()
            count = self._cut.effective if fills else end - start
            return split_evenly(dealt, batching.parts(count)), count

        count = end - start
        lacking = self._runs_per_step - (len(edges) - 1)
        share = self._samples[edges[rank] : edges[rank + 1]] if rank < len(edges) - 1 else self._samples[:0]
        if fills:
            extra = self._other_shares(self._samples[start:end], lacking, self._lengths)
            count += sum(map(len, extra))
            share = share if len(share) else extra[rank - len(edges) + 1]
        if batching.accumulation == 1:
            return split_evenly(share.tolist(), 1), count
        return split_within(share.tolist(), self._lengths[share].tolist(), batching.held), count

    def in_lockstep(self, batching: Batching) -> bool:
        """Whether all ranks have equally many micro-batches in every step."""
        ends_short = self._steps > self._full and not self._fills
        if self._lengths is not None:
            return batching.world_size == 1 or (batching.accumulation == 1 and not ends_short)
        sizes = self._edges[: self._steps + 1].diff()[-2:].tolist() if ends_short else []
        return all(size // batching.world_size >= batching.parts(size) for size in sizes)

    def left_after(self, steps: int) -> torch.Tensor:
        """The samples that the first `steps` steps did not use, in their order."""
        runs = len(self._edges) - 1
        unused = torch.ones(self._full + 1, dtype=torch.bool)
        unused[self._sequence[:steps]] = False
        by_run = unused.repeat_interleave(self._runs_per_step)[:runs]
        return self._samples[by_run.repeat_interleave(self._edges.diff())]

    def _spread(self, edges: torch.Tensor, ranks: int) -> torch.Tensor:
        """Move samples from the steps before into the short last one, until it has one for each rank."""
        samples = len(self._samples)
        if samples < (self._full + 1) * ranks:
            raise ValueError(
                f"{samples} samples in {self._full + 1} step(s) can't give each of {ranks} ranks one in every step. "
                "Use last='fill' or last='drop'."
            )
        if self._lengths is None:
            return torch.minimum(edges, samples - ranks * torch.arange(len(edges) - 1, -1, -1))
        taken = set(edges.tolist())
        free = (place for place in range(samples - 1, 0, -1) if place not in taken)
        return torch.tensor(sorted([*taken, *islice(free, -(len(edges) - 1) % ranks)]))

    def _others(self, step: torch.Tensor, count: int) -> torch.Tensor:
        """`count` samples from outside `step`. They repeat only where the data set is too small to avoid it."""
        others = self._whole[~torch.isin(self._whole, step)] if len(step) < len(self._whole) else self._whole
        drawn = torch.randperm(len(others), generator=seeds.generator(self._seed, "fill"))
        return others[drawn[torch.arange(count) % len(others)]]

    def _other_shares(self, step: torch.Tensor, count: int, lengths: torch.Tensor) -> list[torch.Tensor]:
        drawn = self._others(step, len(self._whole) - len(step) or len(step))
        edges = pack(lengths[drawn], self._cut.effective / self._runs_per_step)[: count + 1].tolist()
        places = [share % (len(edges) - 1) for share in range(count)]
        return [drawn[edges[place] : edges[place + 1]] for place in places]


def pack(lengths: torch.Tensor, budget: float) -> torch.Tensor:
    """The edges of consecutive runs, each as long as `budget` allows, and never empty."""
    count = len(lengths)
    # Bisecting a plain array costs a microsecond a run; indexing a tensor would cost ten times that.
    sums = array.array("d", [0.0]) * (count + 1)
    if count:
        torch.frombuffer(sums, dtype=torch.float64)[1:].copy_(lengths).cumsum_(0)
    edges = array.array("q", [0])
    start = 0
    while start < count:
        limit = sums[start] + budget
        end = start + 64
        if end > count or sums[end] <= limit:
            end = count + 1
        start = bisect_right(sums, limit, start + 2, end) - 1
        edges.append(start)
    return torch.frombuffer(edges, dtype=torch.int64)
