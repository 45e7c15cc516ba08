"""Read PyTorch's flight recorder, which keeps each rank's latest collectives. Recent releases have it on by default."""

from __future__ import annotations

import json
import pickle
import sys
from typing import Any

from ..measurements import Unfinished
from ..stacks.frames import programs_line
from .groups import NAME_CHARACTERS

_NCCL = "_dump_nccl_trace"
_OTHER_BACKENDS = "_dump_fr_trace"
_LATEST_IN_A_GROUP = 3
_MOST_ENTRIES = 12
_PLACE_CHARACTERS = 200


def unfinished() -> Unfinished:
    """Whether NCCL still works on a collective. This is quick, and makes no call to the device."""
    groups = _dump(_NCCL, with_entries=False).get("pg_status", {}).values()
    if not groups:
        return Unfinished.UNKNOWN
    is_open = any(int(group["last_completed_collective"]) < int(group["last_enqueued_collective"]) for group in groups)
    return Unfinished.SOME if is_open else Unfinished.NONE


def latest_collectives() -> str:
    """A JSON list of `RecordedCollective`s, oldest first. It can take a second, so it is read only after a hang."""
    kept = []
    for recorder in (_OTHER_BACKENDS, _NCCL):
        by_group: dict[str, list[dict[str, Any]]] = {}
        for entry in _dump(recorder, with_entries=True).get("entries", []):
            if not entry.get("is_p2p"):
                by_group.setdefault(entry["process_group"][0], []).append(entry)
        for entries in by_group.values():
            # Under NCCL the host runs ahead, so the one that is stuck may be far from the latest. Gloo doesn't tell.
            stuck = [entry for entry in entries[:-_LATEST_IN_A_GROUP] if not entry.get("retired", True)]
            kept += stuck[:1] + entries[-_LATEST_IN_A_GROUP:]
    kept.sort(key=lambda entry: entry["time_created_ns"])
    return json.dumps([_describe(entry) for entry in kept[-_MOST_ENTRIES:]])


def _dump(recorder: str, *, with_entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), recorder, None)
    try:
        record: dict[str, Any] = pickle.loads(dump(with_entries, with_entries, False)) if dump else {}
    except (TypeError, RuntimeError):  # before torch 2.4 it takes no arguments, and has no groups
        return {}
    return record


def _describe(entry: dict[str, Any]) -> dict[str, Any]:
    stack = [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", [])]
    return {
        "group": entry["process_group"][0][:NAME_CHARACTERS],
        "number": entry["collective_seq_id"],
        "kind": entry["profiling_name"].partition(":")[2],
        "sizes": str(entry["input_sizes"][:2])[1:-1],
        "place": programs_line(stack)[:_PLACE_CHARACTERS],
    }
