"""Ranks, grouped by where they stand."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from clusterrun.probe.stacks.frames import format_frame, is_ours, parse_stack, programs_frames
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.tracebacks import OWN_MARK
from clusterrun.rules.ranks import place

_INSTALLATION = re.compile(r"^.*/(site|dist)-packages/|^.*/lib/python[\d.]+/")


@dataclass(frozen=True)
class StackGroup:
    ranks: tuple[int, ...]
    place: str
    stack: str  # innermost frame first


def marked_frames(stack: str, most_own: int | None = None) -> list[str]:
    """The program's own frames get a mark. With `most_own`, only that many of them and the innermost are left."""
    frames = [frame for frame in parse_stack(stack) if not is_ours(frame[0])]
    own = programs_frames(frames)
    if most_own is not None:
        frames = [*(frame for frame in frames[:1] if frame not in own), *own[:most_own]]
    margin = " " * len(OWN_MARK)
    return [(OWN_MARK if frame in own else margin) + _INSTALLATION.sub("", format_frame(frame)) for frame in frames]


def group_by_stack(ranks: Sequence[Heartbeat], culprits: Collection[int] = ()) -> list[StackGroup]:
    """Culprits first, then the rarest. A stuck loader worker follows its rank."""
    members: dict[tuple[str, str], list[int]] = {}
    for rank in ranks:
        members.setdefault((place(rank), rank.stack), []).append(rank.rank)
        if rank.loader_stack:
            members.setdefault(("its loader worker, in the middle of a batch", rank.loader_stack), []).append(rank.rank)
    groups = [StackGroup(tuple(numbers), where, stack) for (where, stack), numbers in members.items()]
    return sorted(groups, key=lambda group: (set(group.ranks).isdisjoint(culprits), len(group.ranks)))
