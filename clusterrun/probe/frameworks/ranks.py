"""The ranks that make a fit together. A program may have a process group, and yet train on one rank alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..notes import tell
from ..peers.collectives import default_device, gather_texts


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, frameworks_size: int) -> Ranks:
        """The default process group, if the framework trains on as many ranks as that has."""
        if frameworks_size > 1 and dist.is_initialized() and dist.get_world_size() == frameworks_size:
            return cls(dist.get_rank(), frameworks_size)
        return cls()

    def tell(self, text: str) -> None:
        """Tell the user, from rank 0 alone."""
        if self.rank == 0:
            tell(text)

    def gather(self, own: str) -> list[str]:
        """Every rank's text. All ranks must call this."""
        return gather_texts(own, default_device()) if self.size > 1 else [own]

    def highest(self, *own: int) -> list[int]:
        """The highest of each of these numbers over the ranks, all of which must call this."""
        if self.size == 1:
            return list(own)
        numbers = torch.tensor(own, device=default_device())
        dist.all_reduce(numbers, dist.ReduceOp.MAX)
        return numbers.tolist()
