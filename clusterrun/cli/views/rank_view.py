"""The ranks of a live attempt: as a table, as plain lines and as JSON."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clusterrun.cli import formatting, output
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.state import State
from clusterrun.rules.ranks import fatal_signal, mark_device_waits, place
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import probe_is_blind
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import judged_heartbeats, sightings

_MOST_ROWS = 8
_MOST_LINES = 4
_STALE_SECONDS = 10


@dataclass(frozen=True)
class _Rank:
    heartbeat: Heartbeat
    age_seconds: float
    phase: str


def rank_table(run: RunStatus) -> list[str]:
    ranks = _live_ranks(run)
    if not ranks:
        return []
    has_gpu = any(each.heartbeat.gpu_memory_bytes for each in ranks)
    memory_headings = ["MEMORY", "GPU"] if has_gpu else ["MEMORY"]
    rows = [["RANK", "NODE", "STEPS", "HEARD", *memory_headings, "PHASE"]]
    for each in _telling(ranks, _MOST_ROWS):
        rank = each.heartbeat
        memory = [formatting.size(rank.memory_bytes)]
        if has_gpu:
            memory.append(formatting.size(rank.gpu_memory_bytes))
        age = f"{formatting.rough(each.age_seconds)} ago"
        rows.append([str(rank.rank), output.cut(rank.node, 12), str(rank.steps), age, *memory, each.phase])
    room = output.width() - len(output.GAP.join([*output.padded(rows)[0][:-1], ""]))
    lines = output.columns([[*row[:-1], output.cut(row[-1], max(room, 20))] for row in rows])
    if rest := ranks[_MOST_ROWS:]:
        lines.append(f"and {len(rest)} more; these are the least recently heard and the furthest behind")
    return lines


def rank_lines(run: RunStatus) -> Iterator[str]:
    for each in _telling(_live_ranks(run), _MOST_LINES):
        rank = each.heartbeat
        used = {"memory": rank.memory_bytes, "GPU": rank.gpu_memory_bytes}
        memory = [f"{name} {formatting.size(amount)}" for name, amount in used.items() if amount]
        yield ", ".join([f"rank {rank.rank}: {each.phase}", f"heard {formatting.rough(each.age_seconds)} ago", *memory])


def ranks_as_json(run: RunStatus) -> list[dict[str, Any]]:
    return [
        {
            "rank": each.heartbeat.rank,
            "node": each.heartbeat.node,
            "activity": each.heartbeat.activity.value,
            "phase": each.heartbeat.phase or None,
            "steps": each.heartbeat.steps,
            "heartbeat_age_seconds": round(each.age_seconds, 1),
            "memory_bytes": each.heartbeat.memory_bytes,
            "gpu_memory_bytes": each.heartbeat.gpu_memory_bytes,
        }
        for each in _live_ranks(run)
    ]


def _live_ranks(run: RunStatus) -> list[_Rank]:
    attempt = run.open_attempt
    if attempt is None or run.state is not State.RUNNING:
        return []
    files = RunDir(run.run_dir).attempt(attempt.number)
    seen = sightings(files)
    mark_device_waits([each.heartbeat for each in seen])
    condemned = {rank.key for rank in judged_heartbeats(files) if rank.live} if attempt.diagnosis else set()
    loading = not probe_is_blind(run)

    def phase(rank: Heartbeat) -> str:
        signalled = fatal_signal(rank.exit_code) in (signal.SIGTERM, signal.SIGKILL)
        if rank.key in condemned and not rank.live and signalled:
            return "ended by clusterrun"
        if loading and rank.activity is Activity.UNSEEN and not rank.pid:
            return "starting up, not yet seen by the probe"
        return output.one_line(place(rank))

    return [_Rank(each.heartbeat, each.age_seconds, phase(each.heartbeat)) for each in seen]


def _telling(ranks: Sequence[_Rank], most: int) -> list[_Rank]:
    chosen = sorted(ranks, key=lambda each: (each.age_seconds < _STALE_SECONDS, each.heartbeat.steps))[:most]
    return sorted(chosen, key=lambda each: each.heartbeat.rank)
