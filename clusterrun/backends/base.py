"""What a backend offers: a `Queue` to the commands outside a job, and an `Allocation` to the supervisor inside it.

SLURM is one backend, and this machine (`--local`) the other. Every method that asks the scheduler may raise
`SchedulerError`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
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
class AllocationState:
    """What the scheduler says about the allocation that we run in."""

    running: bool = True
    seconds_left: float | None = None
    limit_seconds: float | None = None
    ending: Cause | None = None  # why it is being taken away; in preemption's grace period it is still running
    requeued: bool = False  # already on its way back to the queue


class Queue(Protocol):
    def submit(
        self, run: RunDir, env: Mapping[str, str], *, after: str | None = None, exclude: Sequence[str] = ()
    ) -> str: ...

    def job(self, job_id: str, run: RunDir) -> QueuedJob | None: ...

    def jobs_of(self, run: RunDir) -> list[QueuedJob]: ...

    def cancel(self, job_id: str) -> None: ...

    def why_ended(self, job_id: str, run: RunDir, log_offset: int) -> Diagnosis | None:
        """What the scheduler wrote in the job's log from that offset on. It costs no call."""


class Tasks(Protocol):
    """Processes that were started together, on every node."""

    def poll(self) -> int | None: ...

    def kill(self) -> None: ...


class Allocation(Protocol):
    job_id: str
    restarts: int
    nodes: tuple[str, ...]
    log: Path
    kills_after_sigterm: bool  # a SIGTERM to the supervisor is followed by SIGKILL to all, within seconds

    def state(self) -> AllocationState: ...

    def why_ended(self, log_offset: int) -> Diagnosis | None:
        """What the scheduler has written in `log` from that offset on. It costs no call."""

    def failed_nodes(self) -> tuple[str, ...]: ...

    def master_address(self, pattern: str) -> str:
        """How the ranks reach the first node. `pattern` is the site's `master_addr`."""

    def start_workers(self, attempt: AttemptDir) -> Tasks: ...

    def start_on_each_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Tasks: ...

    def start_on_first_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Tasks:
        """One process, with all that the job has on that node."""

    def left_running(self, log: Path) -> Tasks:
        """The tasks that an earlier supervisor of this allocation started with that log."""

    def requeue(self) -> None: ...

    def exclude(self, nodes: Sequence[str], env: Mapping[str, str]) -> None:
        """Keep the requeued job off these nodes. `env` is the submitter's. Raises Refused if too few would be left."""

    def cancel(self) -> None:
        """Have the scheduler's own records say that the job was cancelled."""
