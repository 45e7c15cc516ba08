"""The settings of training: what the script asks for, overruled by the job's `CLUSTERRUN_*` variables."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping

from .durations import parse_duration

_PREFIX = "CLUSTERRUN_"


@dataclass(frozen=True)
class TrainingSettings:
    batch_size: int | None = None
    accumulation: int = 1
    batch_scope: str = "rank"
    checkpoint_dir: Path | None = None
    every_steps: int | None = None
    every_seconds: float | None = None
    keep: int = 3
    group_timeout_seconds: float | None = None
    gpus_per_node: int | None = None  # None outside a run
    world_size: int | None = None
    attempt: int = 1
    resumed_after: int = 0  # the last attempt before `clusterrun resume`

    def __post_init__(self) -> None:
        counts = {
            "batch_size": self.batch_size,
            "accumulation": self.accumulation,
            "checkpoint_every": self.every_steps,
            "checkpoint_keep": self.keep,
        }
        for name, value in counts.items():
            if value is not None and (value < 1 or value != int(value)):
                raise ValueError(f"{name} is {value!r}, but must be a whole number, 1 or more.")
        if self.batch_scope not in ("rank", "global"):
            raise ValueError(f"batch_scope is {self.batch_scope!r}, but must be 'rank' or 'global'.")

    def saving_every(self, interval: int | str) -> TrainingSettings:
        """These settings with another interval between checkpoints: a number of steps, a duration, or "never"."""
        if interval == "never":
            return replace(self, every_steps=None, every_seconds=None)
        if isinstance(interval, str) and not interval.isdigit():
            return replace(self, every_steps=None, every_seconds=parse_duration(interval))
        return replace(self, every_steps=int(interval), every_seconds=None)

    def overruled_by(self, environment: Mapping[str, str]) -> TrainingSettings:
        """These settings, with the job's values wherever `environment` gives one."""
        job = {name[len(_PREFIX) :]: value for name, value in environment.items() if _is_ours(name, value)}
        changes = {field: kind(job[name]) for name, (field, kind) in _VARIABLES.items() if name in job}
        if "BATCH_SIZE" not in job:
            # A job that names no size has no say in how the script's size is meant.
            changes.pop("batch_scope", None)
            changes.pop("accumulation", None)
        # A job that names a folder and no interval wants no periodic checkpoints.
        if changes.keys() & {"checkpoint_dir", "every_steps", "every_seconds"}:
            changes = {"every_steps": None, "every_seconds": None, **changes}
        return replace(self, **changes)


_VARIABLES: dict[str, tuple[str, type]] = {
    "BATCH_SIZE": ("batch_size", int),
    "ACCUMULATION": ("accumulation", int),
    "BATCH_SCOPE": ("batch_scope", str),
    "CHECKPOINT_DIR": ("checkpoint_dir", Path),
    "CHECKPOINT_EVERY_STEPS": ("every_steps", int),
    "CHECKPOINT_EVERY_SECONDS": ("every_seconds", float),
    "CHECKPOINT_KEEP": ("keep", int),
    "GROUP_TIMEOUT_SECONDS": ("group_timeout_seconds", float),
    "GPUS_PER_NODE": ("gpus_per_node", int),
    "WORLD_SIZE": ("world_size", int),
    "ATTEMPT": ("attempt", int),
    "RESUMED_AFTER": ("resumed_after", int),
}


def _is_ours(name: str, value: str) -> bool:
    return name.startswith(_PREFIX) and value != ""
