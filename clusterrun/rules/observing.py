"""From an attempt's heartbeats to what was seen of its program. `probe/measurements.py` gives the form of each text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec

from clusterrun.probe.measurements import NONE
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import Attachment, FirstStep, Observations, ReadFile, SeenBatches

Record = TypeVar("Record")


def observe(ranks: Sequence[Heartbeat]) -> Observations:
    if not ranks:
        return Observations()
    first = min(ranks, key=lambda rank: rank.rank)
    last_save = next((rank.last_checkpoint for rank in ranks if rank.last_checkpoint), "")
    inode, _, last_checkpoint = last_save.partition(" ")
    return Observations(
        ranks=sum(1 for rank in ranks if rank.backwards_begun),
        first_position=None if first.first_position == NONE else first.first_position,
        first_step=_parse(first.first_steps[0], FirstStep) if first.first_steps else None,
        trains_several_times=bool(first.later_optimizers) or len(first.first_steps) > 1,
        files_read=tuple(_files_read(first)),
        files_made=first.files_made,
        checkpoints_saved=sum(rank.checkpoints_saved for rank in ranks),
        last_checkpoint=last_checkpoint,
        last_checkpoint_inode=int(inode) if inode.isdecimal() else 0,
        batches=_parse(first.seen_batches, SeenBatches) or SeenBatches(),
        caught_ooms=sum(map(caught_ooms, ranks)),
        lost_batches=sum(rank.lost_batches for rank in ranks),
        attachment=_attachment(ranks),
    )


def _attachment(ranks: Sequence[Heartbeat]) -> Attachment | None:
    """A rank that has met an obstacle speaks for all."""
    said = filter(None, (_parse(text, Attachment) for text in dict.fromkeys(rank.attachment for rank in ranks)))
    return max(said, key=lambda each: (bool(each.obstacle), each.parts), default=None)


def caught_ooms(rank: Heartbeat) -> int:
    """Those that the rank went on from. Its last one may be what ended it, or what it is stuck in."""
    if rank.oom_errors and rank.oom_unanswered and rank.exit_code != 0:
        return rank.oom_errors - 1
    return rank.oom_errors


def _files_read(rank: Heartbeat) -> Iterator[ReadFile]:
    for line in rank.files_read:
        if len(words := line.split(" ", 2)) == 3:
            yield ReadFile(words[0], words[1] == "weights", words[2])


def _parse(text: str, kind: type[Record]) -> Record | None:
    """None for a text that is empty, or was read while the probe was writing it."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return None
