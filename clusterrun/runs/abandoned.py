"""An attempt whose supervisor is gone: what it achieved, and the order that ends its processes."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from clusterrun.records.attempt import Outcome
from clusterrun.records.causes import Cause
from clusterrun.rules.progress import measure
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import last_heartbeats
from clusterrun.runs.live.orders import Orders, read_orders, write_orders
from clusterrun.runs.live.progress import read_progress


def abandoned_outcome(status: RunStatus, cause: Cause) -> Outcome | None:
    """That of the open attempt, from the files that it left. None if no attempt is open."""
    if not status.open_attempt:
        return None
    folder = RunDir(status.run_dir).attempt(status.open_attempt.number)
    progress = read_progress(folder)
    return measure(
        last_heartbeats(folder),
        status.attempts[:-1],
        cause,
        start=status.open_attempt.start,
        new_checkpoint=None,
        seconds=progress.seconds if progress else 0.0,
        startup_seconds=0.0,
        unsaved_seconds=progress.unsaved_seconds if progress else 0.0,
    )


def order_to_end(status: RunStatus, *, grace_seconds: float) -> None:
    """On a node that SLURM has lost, the open attempt's workers run on. They still read their orders."""
    if not status.open_attempt:
        return
    path = RunDir(status.run_dir).attempt(status.open_attempt.number).orders
    with contextlib.suppress(OSError):
        write_orders(path, replace(read_orders(path) or Orders(), end=True, grace_seconds=grace_seconds))
