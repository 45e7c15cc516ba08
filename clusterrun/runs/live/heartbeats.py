"""What the workers report: one file for each node, one record for each rank."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clusterrun.probe.measurements import NONE
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.files import read_json, write_json

_BLANK = asdict(Heartbeat(rank=NONE, task=NONE))
_LISTS = [name for name, blank in _BLANK.items() if isinstance(blank, tuple)]


def write_heartbeats(path: Path, heartbeats: Iterable[Heartbeat], **extra: Any) -> None:
    ranks = [{n: v for n, blank in _BLANK.items() if (v := getattr(h, n)) != blank} for h in heartbeats]
    write_json(path, {"ranks": ranks, **extra})


def read_heartbeats(path: Path) -> list[Heartbeat]:
    """Raises OSError or ValueError where the file can't be read whole."""
    return parse_heartbeats(read_json(path))


def parse_heartbeats(document: dict[str, Any]) -> list[Heartbeat]:
    try:
        return [_parse(rank) for rank in document["ranks"]]
    except (KeyError, TypeError) as error:
        raise ValueError("not a heartbeat file") from error


def _parse(fields: dict[str, Any]) -> Heartbeat:
    # By position, as matching this many keywords takes most of a pass. What a later release adds falls off the end.
    heartbeat = Heartbeat(*[*(_BLANK | fields).values()][: len(_BLANK)])
    # These two have no default, so a heartbeat without them is no heartbeat.
    heartbeat.rank = fields["rank"]
    heartbeat.task = fields["task"]
    heartbeat.activity = Activity(heartbeat.activity)
    for name in _LISTS:
        if name in fields:
            setattr(heartbeat, name, tuple(fields[name]))
    heartbeat.metrics = dict(heartbeat.metrics)
    return heartbeat
