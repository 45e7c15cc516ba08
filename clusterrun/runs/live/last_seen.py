"""Reads what the supervisor and the workers last saw of a run, for the views."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.state import State
from clusterrun.rules.ranks import mark_device_waits
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import AttemptDir, RunDir
from clusterrun.runs.live.heartbeats import read_heartbeats
from clusterrun.runs.live.progress import read_progress


@dataclass(frozen=True)
class Sighting:
    heartbeat: Heartbeat
    age_seconds: float  # by the file's time, so only to be shown


def add_progress(run: RunStatus) -> RunStatus:
    if not run.attempts:
        return run
    files = RunDir(run.run_dir)
    run.progress = progress = read_progress(files.attempt(run.attempts[-1].number))
    if progress and progress.unseen and run.open_attempt:
        run.unseen = True
    elif progress and not any(map(run.steps_of, run.attempts)) and run.state in (State.COMPLETED, State.CANCELLED):
        ranks = [rank for attempt in run.attempts for rank in last_heartbeats(files.attempt(attempt.number))]
        run.unseen = bool(ranks) and not any(rank.pid for rank in ranks)
    else:
        run.unseen = False
    return run


def sightings(files: AttemptDir) -> list[Sighting]:
    found: list[Sighting] = []
    for path in files.heartbeat_files():
        with contextlib.suppress(OSError, ValueError):
            heartbeats = read_heartbeats(path)
            age = max(0.0, time.time() - path.stat().st_mtime)
            found += (Sighting(heartbeat, age) for heartbeat in heartbeats)
    return sorted(found, key=lambda sighting: sighting.heartbeat.rank)


def last_heartbeats(files: AttemptDir) -> list[Heartbeat]:
    return [sighting.heartbeat for sighting in sightings(files)]


def judged_heartbeats(files: AttemptDir) -> list[Heartbeat]:
    """The ranks as they stood when the attempt was diagnosed."""
    try:
        return read_heartbeats(files.snapshot)
    except (OSError, ValueError):
        return []


def current_ranks(files: AttemptDir) -> list[Heartbeat]:
    """The last heartbeats as the supervisor reads them, with the ranks that wait for their GPU marked."""
    ranks = last_heartbeats(files)
    mark_device_waits(ranks)
    return ranks
