"""Who waits for whom, from each rank's count of collectives in each of its process groups.

Where PyTorch's flight recorder has been read, it adds what those collectives were, and from which lines they came.
"""

from __future__ import annotations

import functools
import graphlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from clusterrun.records.heartbeat import Heartbeat

_COUNT = re.compile(r"(\S+)=(\d+)")
_SAME_SIZES_ON_ALL_RANKS = ("all_reduce", "broadcast")


@dataclass(frozen=True)
class RecordedCollective:
    group: str
    number: int  # in that group
    kind: str
    sizes: str
    place: str  # the program's own line, where the recorder has one


@dataclass(frozen=True)
class Meeting:
    """One number in a group's order of collectives, and what each member made of it."""

    group: str
    number: int
    entered: Sequence[tuple[Heartbeat, RecordedCollective]]
    missed: Sequence[Heartbeat]

    @property
    def is_a_clash(self) -> bool:
        calls = {(each.kind, each.sizes * (each.kind in _SAME_SIZES_ON_ALL_RANKS)) for _, each in self.entered}
        return len(calls) > 1


def groups_in_use(ranks: Sequence[Heartbeat]) -> int:
    return len({group for rank in ranks for group, count in _counts(rank).items() if count})


def ahead(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    """The ranks that have begun a collective that another member of its group has not."""
    spans = _spans(ranks)
    return [rank for rank in ranks if any(count > spans[group][0] for group, count in _counts(rank).items())]


def lagging(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    """The ranks that have not begun a collective that another member of its group has."""
    spans = _spans(ranks)
    return [rank for rank in ranks if any(count < spans[group][1] for group, count in _counts(rank).items())]


def holding_up(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    """The ranks that others wait for, and that wait for nobody themselves."""
    waiting = {rank.key for rank in ahead(ranks)}
    return [rank for rank in lagging(ranks) if rank.key not in waiting]


def wait_in_a_circle(ranks: Sequence[Heartbeat]) -> bool:
    """Whether ranks wait for one another in different groups, so that none of them can ever go on."""
    spans = _spans(ranks)
    waits_for: graphlib.TopologicalSorter[object] = graphlib.TopologicalSorter()
    for rank in ranks:
        for group, count in _counts(rank).items():
            fewest, most = spans[group]
            if count > fewest:
                waits_for.add(rank.key, group)
            elif count < most:
                waits_for.add(group, rank.key)
    try:
        waits_for.prepare()
    except graphlib.CycleError:
        return True
    return False


def failed_meetings(ranks: Sequence[Heartbeat]) -> list[Meeting]:
    """In each group, the first recorded collective that some member made differently, or has not entered."""
    first: dict[str, Meeting] = {}
    for meeting in _meetings(ranks):
        if meeting.missed or meeting.is_a_clash:
            first.setdefault(meeting.group, meeting)
    return list(first.values())


def _meetings(ranks: Sequence[Heartbeat]) -> Iterator[Meeting]:
    entered: dict[tuple[str, int], list[tuple[Heartbeat, RecordedCollective]]] = {}
    reached: dict[str, list[tuple[Heartbeat, int]]] = {}  # by group: each member's last number
    for rank in ranks:
        recorded = _recorded(rank.latest_collectives)
        for each in recorded:
            entered.setdefault((each.group, each.number), []).append((rank, each))
        last = {each.group: each.number for each in recorded}
        # Gloo's own count includes sends and receives, so it is used only for a group that the recorder lacks.
        for group, number in ({**_counts(rank), **last} if rank.latest_collectives else {}).items():
            reached.setdefault(group, []).append((rank, number))
    for (group, number), entries in sorted(entered.items(), key=lambda item: item[0]):
        yield Meeting(group, number, entries, [rank for rank, last_number in reached[group] if last_number < number])


def _recorded(text: str) -> list[RecordedCollective]:
    try:
        return msgspec.json.decode(text, type=list[RecordedCollective])
    except msgspec.DecodeError:  # there is none, or it was read while the probe was writing it
        return []


def _spans(ranks: Sequence[Heartbeat]) -> dict[str, tuple[int, int]]:
    """The fewest and the most collectives in each group."""
    spans: dict[str, tuple[int, int]] = {}
    for rank in ranks:
        for group, count in _counts(rank).items():
            fewest, most = spans.get(group, (count, count))
            spans[group] = min(fewest, count), max(most, count)
    return spans


def _counts(rank: Heartbeat) -> Mapping[str, int]:
    return _parse_counts(rank.groups) if rank.groups else {"": rank.collectives}


@functools.lru_cache(maxsize=1024)  # thousands of ranks report the same few texts
def _parse_counts(text: str) -> Mapping[str, int]:
    return {group: int(count) for group, count in _COUNT.findall(text)}
