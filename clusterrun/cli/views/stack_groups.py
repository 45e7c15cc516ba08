"""Ranks, grouped by where they stand."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.ranks import place

_PLUMBING = re.compile(
    r"/torch/|/clusterrun/training/|/probe/(hooks\.py|code/)|<frozen |/lib/python[\d.]+/(?!site-packages|dist-packages)"
)


@dataclass(frozen=True)
class StackGroup:
    ranks: tuple[int, ...]
    place: str
    frames: tuple[str, ...]  # innermost first

    def telling_frames(self, most: int) -> list[str]:
        """The innermost frame, then the program's own."""
        own = [frame for frame in self.frames[1:] if not _PLUMBING.search(frame)]
        return [
            re.sub(r"^.*/(site|dist)-packages/|^.*/lib/python[\d.]+/", "", f) for f in [*self.frames[:1], *own][:most]
        ]


def group_by_stack(ranks: Sequence[Heartbeat], culprits: Collection[int] = ()) -> list[StackGroup]:
    """Culprits first, then the rarest."""
    members: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        members.setdefault((place(rank), rank.stack), []).append(rank.rank)
    groups = [StackGroup(tuple(ns), where, tuple(stack.splitlines())) for (where, stack), ns in members.items()]
    return sorted(groups, key=lambda group: (set(group.ranks).isdisjoint(culprits), len(group.ranks)))
