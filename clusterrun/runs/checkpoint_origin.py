"""Finds the checkpoint that a new run would start from, and the run that wrote it. This only informs."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path

from clusterrun.errors import BadInput
from clusterrun.records.events import CheckpointFound
from clusterrun.runs import registry
from clusterrun.runs.code.selection import folder_after_setup
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan
from clusterrun.runs.resume_glob import pattern_of, usable_checkpoints
from clusterrun.spec.plan import Plan

_CLOCK_SLACK_SECONDS = 0.05  # a file's time comes from a coarser clock than the journal's


def existing_checkpoint(plan: Plan, run: RunDir) -> CheckpointFound | None:
    matches = _matches(plan, run)
    return CheckpointFound(str(matches[-1]), _writer_of(matches[-1])) if matches else None


def _matches(plan: Plan, run: RunDir) -> list[Path]:
    if not plan.job.resume:
        return []
    return [found.path for found in usable_checkpoints(pattern_of(plan.job, run), folder_after_setup(plan), ())]


def _writer_of(checkpoint: Path) -> str:
    """The id of the user's run that had an attempt going when the file was written, and whose own it could be.

    Empty if there is no such run, or more than one.
    """
    writers = []
    for run_id, run in registry.all_runs().items():
        with contextlib.suppress(OSError, ValueError, BadInput):
            written_at = checkpoint.stat().st_mtime
            was_running = any(
                attempt.started_at - _CLOCK_SLACK_SECONDS <= written_at <= (attempt.ended_at or math.inf)
                for attempt in Journal(run).status().attempts
            )
            if was_running and _is_own(checkpoint.resolve(), run):
                writers.append(run_id)
    return writers[0] if len(writers) == 1 else ""


def _is_own(checkpoint: Path, run: RunDir) -> bool:
    return checkpoint.is_relative_to(run.path) or checkpoint in map(Path.resolve, _matches(read_plan(run), run))
