"""Everything that can be written in a run's journal.

To add an event, add its class here, with the name that it has on disk. Then say what it does to the status in
`runs/journal/fold.py`, and how it reads in `runs/journal/event_text.py`. If it moves the run to another state, give it
a move in `rules/lifecycle.py`.

A field that is added to an event needs a default, as the journals that users already have lack it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Decision
from clusterrun.records.node_check import Check, NodeFault
from clusterrun.records.observations import ShrinkEffect, Start
from clusterrun.records.phase import PhaseName
from clusterrun.records.state import State

BY_NAME: dict[str, type[Event]] = {}


@dataclass(frozen=True)
class Event:
    """An instance of this base class stands for an event that a later release wrote."""

    kind: ClassVar[str] = ""
    # By the wall clock, so for people only. The journal sets it.
    time: float = field(default=0.0, kw_only=True, compare=False)

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind = kind
        BY_NAME[kind] = cls


# From the commands


@dataclass(frozen=True)
class Created(Event, kind="created"):
    id: str
    name: str
    local: bool
    gpus: int
    batch: Batch
    overrides: tuple[str, ...] = ()
    sweep: str | None = None
    variant: tuple[str, ...] = ()
    notifies: bool = False


@dataclass(frozen=True)
class CheckpointFound(Event, kind="checkpoint_found"):
    """`resume.glob` matched this when the run was submitted."""

    path: str
    writer: str  # the id of the run that wrote it, or empty


@dataclass(frozen=True)
class WaitsFor(Event, kind="waits_for"):
    """From `submit --after`: nothing of this run starts until that one has completed."""

    id: str
    run_dir: str


@dataclass(frozen=True)
class CancelRequested(Event, kind="cancel_requested"):
    pass


@dataclass(frozen=True)
class Resumed(Event, kind="resumed"):
    overrides: tuple[str, ...]
    batch: Batch
    gpus: int
    effective_batch_changed: bool
    notifies: bool = False


@dataclass(frozen=True)
class ResumeRefused(Event, kind="resume_refused"):
    """Takes back the last `Resumed`, and all that followed it."""

    reason: str


# On the way to an allocation


@dataclass(frozen=True)
class Submitting(Event, kind="submitting"):
    """Written before `sbatch`, so that after a crash the job is looked for and not submitted twice."""

    cluster: str | None


@dataclass(frozen=True)
class Submitted(Event, kind="submitted"):
    job_id: str
    # Set only by `clusterrun run`, whose job is the user's own: the working directory that SLURM lists it with.
    own_job_workdir: str = ""


@dataclass(frozen=True)
class WaitOver(Event, kind="wait_over"):
    """The run that this one waited for has completed."""

    id: str


@dataclass(frozen=True)
class Requeued(Event, kind="requeued"):
    pass


@dataclass(frozen=True)
class Allocated(Event, kind="allocated"):
    """A supervisor has claimed the run for its allocation."""

    job_id: str
    restarts: int  # how often SLURM has requeued the job; with its id, this names the allocation
    log_offset: int  # where this allocation's part of the job's log begins


# Around the training


@dataclass(frozen=True)
class NodesAvoided(Event, kind="nodes_avoided"):
    """At submission: nodes that other runs of this user have found faulty."""

    nodes: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class NodesChecked(Event, kind="nodes_checked"):
    """The check of a new allocation, with what follows from it."""

    nodes: tuple[str, ...]
    seconds: float
    faults: tuple[NodeFault, ...] = ()
    exclude: tuple[str, ...] = ()
    stop_reason: str = ""
    doubted: Check | None = None  # one that fails so widely that it may be wrong itself
    readmit: tuple[str, ...] = ()  # what that check had excluded


@dataclass(frozen=True)
class PhaseStarted(Event, kind="phase_started"):
    name: PhaseName
    node: str


@dataclass(frozen=True)
class PhaseEnded(Event, kind="phase_ended"):
    name: PhaseName
    seconds: float
    failure: str = ""  # why it did not reach its end


# During an attempt


@dataclass(frozen=True)
class AttemptStarted(Event, kind="attempt_started"):
    number: int
    batch: Batch
    nodes: tuple[str, ...]
    checkpoint: str  # from `resume.glob`, or empty


@dataclass(frozen=True)
class StartJudged(Event, kind="start_judged"):
    start: Start
    text: str


@dataclass(frozen=True)
class ShrinkJudged(Event, kind="shrink_judged"):
    effect: ShrinkEffect
    batch: Batch  # as the run goes on with it
    text: str


@dataclass(frozen=True)
class Diagnosed(Event, kind="diagnosed"):
    diagnosis: Diagnosis


@dataclass(frozen=True)
class Recovered(Event, kind="recovered"):
    """A hang that was left alone has ended by itself."""


@dataclass(frozen=True)
class Diverged(Event, kind="diverged"):
    """The weights are not finite, and the job is one that only reports that."""

    diagnosis: Diagnosis


@dataclass(frozen=True)
class Rescue(Event, kind="rescue"):
    """What was saved before the attempt was ended, or why nothing was."""

    text: str


# Endings. Only `rules/lifecycle.py` makes these two.


@dataclass(frozen=True)
class AttemptEnded(Event, kind="attempt_ended"):
    """One event holds the finding and the decision, so that no kill can come between them."""

    number: int
    diagnosis: Diagnosis | None  # None where the program completed
    outcome: Outcome
    decision: Decision
    after_follows: bool = False  # the training has completed, and the run still has its `after` lines to do


@dataclass(frozen=True)
class Finished(Event, kind="finished"):
    """The run has ended while no attempt was open."""

    state: State
    reason: str
    cause: Cause | None = None  # of a failure


# At any time


@dataclass(frozen=True)
class Note(Event, kind="note"):
    text: str
    readmitted: str | None = None  # an excluded node that the run may use again


@dataclass(frozen=True)
class CodeChanged(Event, kind="code_changed"):
    attempt: int
    files: dict[str, str]  # their new digests, by path
    text: str


@dataclass(frozen=True)
class JobChanged(Event, kind="job_changed"):
    """After a requeue, the user's own script gave `clusterrun run` another command or other keys."""

    text: str


@dataclass(frozen=True)
class NotifierFailed(Event, kind="notifier_failed"):
    text: str
