"""An attempt: one start of the program on all ranks, why it ended and how far it got."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Action, Decision
from clusterrun.records.observations import MemoryGrowth, Observations, ShrinkEffect, Start
from clusterrun.records.words import Word


class Stage(Word):
    """Where in the program an attempt failed, if that was not in the middle of its training."""

    BEFORE_DATA = "before_data"  # no rank had asked for a batch, or run a model
    VALIDATION = "validation"  # or any other work without gradients between steps
    AFTER_TRAINING = "after_training"  # the culprit had left the training loop


@dataclass(frozen=True)
class Shortage:
    """What was seen of an allocation that failed. The next attempt's is held against it."""

    asked_bytes: int = 0
    total_bytes: int = 0  # of the GPU, or of the node
    on_the_host: bool = False
    samples: tuple[int, ...] = ()  # the batch's places in its data set
    validation_batch: str = ""  # its size, in words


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
    stop_reason: str = ""  # set where no remedy can help, whatever the cause's usual one is
    may_pass: bool = False  # a restart may help, whatever the cause's usual remedy is
    stage: Stage | None = None
    shortage: Shortage = Shortage()
    warnings: tuple[str, ...] = ()  # the culprit's last ones before the fault
    stack: str = ""  # where the culprit exited or crashed without a traceback, innermost frame first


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
    observed: Observations = field(default_factory=Observations)
    growth: tuple[MemoryGrowth, ...] = ()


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
    divergence: str = ""  # in words, where the attempt was not stopped for it
    notes: list[str] = field(default_factory=list)
    start: Start = field(default_factory=Start)
    start_text: str = ""
    shrink_effect: ShrinkEffect | None = None  # in the attempt that first showed it
    shrink_text: str = ""

    @property
    def cause(self) -> Cause | None:
        return self.diagnosis.cause if self.diagnosis else None

    @property
    def action(self) -> Action | None:
        return self.decision.action if self.decision else None

    @property
    def resumed_from(self) -> str | None:
        return self.start.resumed_from

    @property
    def started_over(self) -> bool | None:
        return self.start.started_over

    def as_json(self) -> dict[str, Any]:
        diagnosis = self.diagnosis
        return {
            "number": self.number,
            "slurm_job_id": self.slurm_job_id,
            "batch_size": self.batch.size,
            "accumulation": self.batch.accumulation,
            "parts": self.batch.parts,
            "steps": self.outcome.steps,
            "hung": bool(diagnosis and diagnosis.hung),
            "cause": self.cause,
            "culprit_ranks": list(diagnosis.culprit_ranks) if diagnosis else [],
            "action": self.action,
            "stage": diagnosis.stage if diagnosis else None,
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
            "divergence": self.divergence or None,
            "notes": self.notes,
            "seconds": self.outcome.seconds,
            "lost_seconds": self.outcome.lost_seconds,
            "resumed_from": self.resumed_from,
            "started_over": self.started_over,
        }
