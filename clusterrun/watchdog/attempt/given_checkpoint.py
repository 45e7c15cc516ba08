"""Looks into the checkpoint that a failed attempt was told to resume from, for `rules/diagnosis/`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.damaged_checkpoint import GivenCheckpoint, blame_checkpoint
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.orders import Launch
from clusterrun.runs.resume_glob import files_in
from clusterrun.spec.job import Job
from clusterrun.watchdog.attempt.launching import checkpoints_of

_OLDER_ONES_COMPARED = 2  # the one before may be half-written too
_LARGEST_PARSED_BYTES = 8 * 2**20


def unless_the_checkpoint_was_damaged(
    diagnosis: Diagnosis, ranks: Sequence[Heartbeat], job: Job, run: RunDir, launch: Launch
) -> Diagnosis:
    if "checkpoint" not in launch.placeholders or any(rank.steps for rank in ranks):
        return diagnosis
    given = Path(launch.placeholders["checkpoint"])
    paths = [checkpoint.path for checkpoint in checkpoints_of(job, run, [])]
    older = paths[: paths.index(given)] if given in paths else []
    older_sizes: dict[str, int] = {}
    for checkpoint in older[-_OLDER_ONES_COMPARED:]:
        for name, size in _sizes(checkpoint).items():
            older_sizes[name] = max(size, older_sizes.get(name, 0))
    sizes = _sizes(given)
    cut_short = [name for name, size in sizes.items() if size <= _LARGEST_PARSED_BYTES and _is_bad_json(given / name)]
    return blame_checkpoint(diagnosis, GivenCheckpoint(given.name, sizes, cut_short, older_sizes if older else None))


def _sizes(checkpoint: Path) -> dict[str, int]:
    try:
        if checkpoint.is_file():
            return {"": checkpoint.stat().st_size}
    except OSError:
        return {}
    return {str(path.relative_to(checkpoint)): status.st_size for path, status in files_in(checkpoint)}


def _is_bad_json(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
    except ValueError:
        return True
    except OSError:
        pass
    return False
