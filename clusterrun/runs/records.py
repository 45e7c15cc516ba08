"""The values that the journal keeps."""

from __future__ import annotations

import enum
from dataclasses import dataclass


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
