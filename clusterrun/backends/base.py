"""What the two backends have in common."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clusterrun.runs.layout import AttemptDir, RunDir

# squeue shows a flag, such as COMPLETING, in place of the state under it, and a requeued job as one that waits.
# NODE_FAIL is not final: SLURM doesn't wait for a node that is down, where a supervisor may yet submit another job.
_FINAL_STATES = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "PREEMPTED"}
)
_WAITING_STATES = frozenset(
    {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD", "EXPEDITING"}
)


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str  # in SLURM's words
    workdir: str = ""
    reason: str = ""

    @property
    def over(self) -> bool:
        return self.state in _FINAL_STATES

    @property
    def waiting(self) -> bool:
        return self.state in _WAITING_STATES


@dataclass(frozen=True)
class Facts:
    """What the scheduler says about the allocation that we run in."""

    running: bool = True
    seconds_left: float | None = None
    limit_seconds: float | None = None
    cancelled: bool = False
    preempted: bool = False
    requeued: bool = False  # already on its way back to the queue


class Queue(Protocol):
    """A backend as seen from outside a job. Its methods raise SlurmError."""

    def submit(
        self, run: RunDir, env: Mapping[str, str], *, after: str | None = None, exclude: Sequence[str] = ()
    ) -> str: ...

    def job(self, job_id: str, run: RunDir) -> QueuedJob | None: ...

    def jobs_of(self, run: RunDir) -> list[QueuedJob]: ...

    def cancel(self, job_id: str) -> None: ...


class Step(Protocol):
    """Processes started on every node."""

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...


class Allocation(Protocol):
    """A backend as the supervisor sees it."""

    job_id: str
    restarts: int
    nodes: tuple[str, ...]

    def facts(self) -> Facts: ...

    def failed_nodes(self) -> tuple[str, ...]: ...

    def start_workers(self, attempt: AttemptDir) -> Step: ...

    def start_on_each_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Step: ...


def own_python() -> list[str]:
    """This interpreter, deaf to the PYTHONPATH of a job's `setup` unless clusterrun was itself found that way."""
    entries = [os.path.realpath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    loaded = [getattr(sys.modules.get(name), "__file__", None) for name in ("clusterrun", "pydantic", "psutil")]
    needed = any(Path(file).resolve().is_relative_to(entry) for file in loaded if file for entry in entries)
    return [sys.executable] if needed and not sys.flags.ignore_environment else [sys.executable, "-E"]
