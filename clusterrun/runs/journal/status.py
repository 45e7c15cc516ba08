"""A run's status, and its JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from clusterrun.records.attempt import Attempt
from clusterrun.records.batch import Batch
from clusterrun.records.events import Event, NodesChecked, WaitsFor
from clusterrun.records.phase import Phase
from clusterrun.records.state import State
from clusterrun.rules.lifecycle import Life, LifeState
from clusterrun.runs.files import VERSION
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.progress import Progress


@dataclass
class RunStatus:
    run_dir: Path
    id: str = ""
    name: str = ""
    local: bool = False
    gpus: int = 0
    created_at: float = 0.0
    ended_at: float | None = None
    sweep: str | None = None  # the id of the sweep that it is part of
    variant: tuple[str, ...] = ()  # its own overrides in that sweep
    overrides: tuple[str, ...] = ()
    state: State = State.PENDING
    reason: str = ""  # why it ended, or why it waits
    batch: Batch = field(default_factory=lambda: Batch(None, 1))
    effective_batch_changed: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)  # each start of `before` or `after`
    waits_for: WaitsFor | None = None  # the run that has yet to complete before this one starts
    events: list[dict[str, Any]] = field(default_factory=list)  # the journal's lines, for callers of the API
    code_change: str = ""  # in words, once an attempt has started on other code than was submitted
    job_change: str = ""  # likewise, once the user's own script has given it another command or other keys
    notifies: bool = False

    # Not from the journal: the API adds what the supervisor last saw of the latest attempt.
    progress: Progress | None = None
    unseen: bool = False  # the probe can't see the program, or never did

    cluster: str | None = None
    job_ids: list[str] = field(default_factory=list)  # SLURM's, or the local backend's
    own_job_workdir: str = ""  # set for a run of `clusterrun run`, which is a guest in the user's own job
    attempts_before_resume: int = 0  # `clusterrun resume` gives the run a fresh allowance
    excluded_nodes: list[str] = field(default_factory=list)
    node_check: NodesChecked | None = None  # of the latest allocation
    bad_checkpoints: list[str] = field(default_factory=list)
    batch_changes: list[bool] = field(default_factory=list)  # for each, whether it changed the effective batch
    history: list[Event] = field(default_factory=list)  # `events`, typed
    life: Life = field(default_factory=Life)
    folder_lost: bool = False  # all that is known of the run is its id, and what the queue says
    deleted: bool = False  # and the queue has no job for it

    @property
    def place_in_a_list(self) -> tuple[float, str]:
        """A key that sorts the oldest run first."""
        return self.created_at, self.id

    @property
    def submitting(self) -> bool:
        return self.life.state is LifeState.SUBMITTING

    @property
    def cancel_requested(self) -> bool:
        return self.life.cancel_requested

    @property
    def allocation(self) -> dict[str, Any] | None:
        """The journal's line for the last allocation that a supervisor ran in."""
        lines = zip(self.history, self.events, strict=True)
        return next((line for event, line in lines if event is self.life.holder), None)

    @property
    def job_id(self) -> str | None:
        return self.job_ids[-1] if self.job_ids else None

    @property
    def slurm_job_id(self) -> str | None:
        return None if self.local else self.job_id

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended_at is None else None

    @property
    def open_phase(self) -> Phase | None:
        return self.phases[-1] if self.phases and self.phases[-1].ended_at is None else None

    @property
    def in_own_job(self) -> bool:
        return bool(self.own_job_workdir)

    @property
    def foreign_checkpoint(self) -> str:
        """The checkpoint that the run began from, and so did not write. Empty if there is none."""
        if self.attempts and self.attempts[0].checkpoint:
            return self.attempts[0].checkpoint
        found_by_itself = (attempt.resumed_from for attempt in self.attempts if attempt.start.foreign)
        return next(filter(None, found_by_itself), "")

    @property
    def live_progress(self) -> Progress | None:
        return self.progress if self.open_attempt and self.state is State.RUNNING else None

    @property
    def step(self) -> int | None:
        """Over the whole run where the program tells it, else in the latest attempt."""
        if self.progress is None:
            return None
        return self.progress.steps if self.progress.position is None else self.progress.position

    @property
    def seconds_to_finish(self) -> float | None:
        progress = self.live_progress
        if not (progress and progress.total_position and progress.position is not None and progress.steps_per_second):
            return None
        return max(0, progress.total_position - progress.position) / progress.steps_per_second

    @property
    def gpu_hours(self) -> float:
        return sum(attempt.gpus * self.seconds_of(attempt) for attempt in self.attempts) / 3600

    @property
    def gpu_hours_lost(self) -> float:
        return sum(attempt.gpus * attempt.outcome.lost_seconds for attempt in self.attempts) / 3600

    @property
    def caught_ooms(self) -> int:
        return sum(map(self.caught_ooms_of, self.attempts))

    @property
    def lost_batches(self) -> int:
        live = self.progress.lost_batches if self.progress and self.open_attempt else 0
        return live + sum(attempt.outcome.observed.lost_batches for attempt in self.attempts)

    def seconds_of(self, attempt: Attempt) -> float:
        return self.progress.seconds if self.progress and attempt is self.open_attempt else attempt.outcome.seconds

    def steps_of(self, attempt: Attempt) -> int:
        return self.progress.steps if self.progress and attempt is self.open_attempt else attempt.outcome.steps

    def caught_ooms_of(self, attempt: Attempt) -> int:
        if self.progress and attempt is self.open_attempt:
            return self.progress.caught_ooms
        return attempt.outcome.observed.caught_ooms

    def observed_batch_of(self, attempt: Attempt) -> tuple[int | None, int | None]:
        """The samples in a typical pass, and the passes in a step."""
        if self.progress and attempt is self.open_attempt:
            return self.progress.observed_batch_size, self.progress.observed_accumulation
        batches = attempt.outcome.observed.batches
        return batches.samples or None, batches.passes_in_a_step or None

    def _attempt_as_json(self, attempt: Attempt) -> dict[str, Any]:
        """With the live figures, for the attempt that is open."""
        size, accumulation = self.observed_batch_of(attempt)
        return attempt.as_json() | {
            "steps": self.steps_of(attempt),
            "seconds": self.seconds_of(attempt),
            "observed_batch_size": size,
            "observed_accumulation": accumulation,
            "caught_ooms": self.caught_ooms_of(attempt),
        }

    def _phase_as_json(self, phase: Phase) -> dict[str, Any]:
        log = RunDir(self.run_dir).phase_log(phase)
        return asdict(phase) | {"failure": phase.failure or None, "log": str(log)}

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "id": self.id,
            "name": self.name,
            "state": self.state,
            "reason": self.reason or None,
            "run_dir": str(self.run_dir),
            "slurm_job_id": self.slurm_job_id,
            "created_at": self.created_at,
            "batch_size": self.batch.size,
            "accumulation": self.batch.accumulation,
            "parts": self.batch.parts,
            "effective_batch_changed": self.effective_batch_changed,
            "excluded_nodes": self.excluded_nodes,
            "node_faults": [
                asdict(fault) for event in self.history if isinstance(event, NodesChecked) for fault in event.faults
            ],
            "ended_at": self.ended_at,
            "sweep": self.sweep,
            "overrides": [*self.overrides, *self.variant],
            "step": self.step,
            "seconds_to_finish": self.seconds_to_finish,
            "unseen": self.unseen,
            "code_changed": bool(self.code_change),
            "foreign_checkpoint": self.foreign_checkpoint or None,
            "gpu_hours": self.gpu_hours,
            "gpu_hours_lost": self.gpu_hours_lost,
            "progress": asdict(self.live_progress) if self.live_progress else None,
            "attempts": [self._attempt_as_json(attempt) for attempt in self.attempts],
            "phases": [self._phase_as_json(phase) for phase in self.phases],
            "waits_for": self.waits_for and self.waits_for.id,
        }
