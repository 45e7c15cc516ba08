"""What the supervisor sees of a live attempt, for the views. Nothing is decided from it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from clusterrun.runs.files import append_line, build, read_json, read_lines, write_json
from clusterrun.runs.layout import AttemptDir


@dataclass(frozen=True)
class Progress:
    time: float  # wall clock
    seconds: float  # since the attempt began
    steps: int = 0
    position: int | None = None
    total_position: int | None = None
    resumed_position: int | None = None
    saved_position: int | None = None
    steps_per_second: float | None = None
    stalled_seconds: float = 0.0  # without progress
    quiet_seconds: float = 0.0  # without visible work either
    unsaved_seconds: float = 0.0  # since the last step that a checkpoint holds
    deadline: str = ""  # the name of the timeout in force
    deadline_seconds: float | None = None
    unseen: bool = False
    observed_batch_size: int | None = None
    observed_accumulation: int | None = None
    caught_ooms: int = 0
    lost_batches: int = 0
    no_checkpoint_in_sight: bool = False  # though half of the allocation's time has passed
    memory_bytes: int = 0  # of the largest rank
    children_bytes: int = 0  # of the rank whose loader workers and other children hold most
    gpu_memory_bytes: int = 0
    allocation_seconds_left: float | None = None
    # Since the first step, as the mean over the ranks.
    data_ms: int = 0
    compute_ms: int = 0
    waiting_ms: int = 0
    other_ms: int = 0
    # For a site's `usage_dir`. `runs/usage/idle_meter.py` fills these in.
    seconds_since_step: float | None = None
    idle_reason: str = "unknown"
    idle_seconds: dict[str, float] = field(default_factory=dict)  # by reason
    gpu_percent: float | None = None  # the utilisation of all the job's GPUs, in the last half minute
    gpu_mean_percent: float | None = None
    gpu_measured_seconds: float = 0.0  # the time that the mean covers
    metrics: dict[str, float | str] = field(default_factory=dict)


def write_progress(attempt: AttemptDir, progress: Progress, *, keep: bool) -> None:
    write_json(attempt.progress, asdict(progress))
    if keep:
        append_line(attempt.history, asdict(progress))


def read_progress(attempt: AttemptDir) -> Progress | None:
    try:
        return build(Progress, read_json(attempt.progress))
    except (OSError, ValueError):
        return None


def read_history(attempt: AttemptDir) -> list[Progress]:
    try:
        return [build(Progress, line) for line in read_lines(attempt.history)]
    except OSError:
        return []
