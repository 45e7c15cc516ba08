"""The values that the journal keeps."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any


class _Word(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


class State(_Word):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self not in (State.PENDING, State.RUNNING)


class Cause(_Word):
    OUT_OF_MEMORY = "out_of_memory"
    HANG = "hang"
    DATA_STALL = "data_stall"
    RANK_MISMATCH = "rank_mismatch"
    HOST_MEMORY = "host_memory"
    SHARED_MEMORY = "shared_memory"
    NETWORK = "network"
    HARDWARE = "hardware"
    NODE_FAILURE = "node_failure"
    PREEMPTED = "preempted"
    REQUEUED = "requeued"
    TIME_LIMIT = "time_limit"
    STORAGE = "storage"
    BAD_CHECKPOINT = "bad_checkpoint"
    KILLED = "killed"
    ERROR = "error"
    CANCELLED = "cancelled"


class Action(_Word):
    SHRINK = "shrink"
    RESTART = "restart"
    EXCLUDE_NODE = "exclude_node"
    STOP = "stop"


class Route(_Word):
    RELAUNCH = "relaunch"
    REQUEUE = "requeue"
    RESUBMIT = "resubmit"


@dataclass(frozen=True)
class Batch:
    size: int | None
    accumulation: int

    @property
    def effective(self) -> int | None:
        return self.size and self.size * self.accumulation

    def __str__(self) -> str:
        return "unset" if self.size is None else f"{self.size} x {self.accumulation}"


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    summary: str
    hung: bool = False
    confirmed: bool = True  # otherwise suspected
    culprit_ranks: tuple[int, ...] = ()
    culprit_nodes: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    traceback: str = ""
    advice: str = ""


@dataclass(frozen=True)
class Outcome:
    """How far an attempt got. Positions are step numbers over the whole run, where the program tells them."""

    steps: int = 0
    position: int | None = None
    resumed_position: int | None = None
    saved_position: int | None = None
    further: bool = False  # than every attempt before it
    accumulates: bool = False  # by its own word: Loop or an integration
    survivors: int = 0
    seconds: float = 0.0
    startup_seconds: float = 0.0
    lost_seconds: float = 0.0


@dataclass(frozen=True)
class Decision:
    action: Action | None
    reason: str
    batch: Batch | None = None  # for the next attempt, where it changes
    routes: tuple[Route, ...] = ()  # in order of preference
    exclude: tuple[str, ...] = ()
    skip_checkpoint: str = ""


@dataclass
class Attempt:
    number: int
    slurm_job_id: str | None
    batch: Batch
    nodes: tuple[str, ...]
    started_at: float  # wall-clock times are for people; they decide nothing
    checkpoint: str = ""  # from `resume.glob`
    gpus: int = 0
    ended_at: float | None = None
    diagnosis: Diagnosis | None = None
    outcome: Outcome = field(default_factory=Outcome)
    decision: Decision | None = None
    rescue: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def cause(self) -> Cause | None:
        return self.diagnosis.cause if self.diagnosis else None

    @property
    def action(self) -> Action | None:
        return self.decision.action if self.decision else None

    def as_json(self) -> dict[str, Any]:
        diagnosis = self.diagnosis
        return {
            "number": self.number,
            "slurm_job_id": self.slurm_job_id,
            "batch_size": self.batch.size,
            "accumulation": self.batch.accumulation,
            "steps": self.outcome.steps,
            "hung": bool(diagnosis and diagnosis.hung),
            "cause": self.cause,
            "culprit_ranks": list(diagnosis.culprit_ranks) if diagnosis else [],
            "action": self.action,
            "confirmed": diagnosis.confirmed if diagnosis else None,
            "summary": diagnosis.summary if diagnosis else None,
            "evidence": list(diagnosis.evidence) if diagnosis else [],
            "reason": self.decision.reason if self.decision else None,
            "nodes": list(self.nodes),
            "started_at": self.started_at,
            "ended_at": self.ended_at,
            "last_step": self.outcome.position,
            "resumed_step": self.outcome.resumed_position,
            "saved_step": self.outcome.saved_position,
            "rescue": self.rescue or None,
            "notes": self.notes,
            "seconds": self.outcome.seconds,
            "lost_seconds": self.outcome.lost_seconds,
        }
