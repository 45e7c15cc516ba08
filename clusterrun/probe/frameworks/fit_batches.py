"""The batches of one fit: what it makes of the job's size, and what the supervisor is told of that."""

from __future__ import annotations

import json
import os
from typing import Any, NoReturn

from .. import program
from ..settings import TrainingSettings
from .batch_plan import BatchPlan, JobBatch, Loader, plan_batches
from .cutting.cutter import Cutter
from .cutting.parts import Part
from .ranks import Ranks
from .rest_of_epoch import fixed_batch_size


class CannotCut(RuntimeError):
    pass


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):  # such as a DataLoader over a stream
        return None


class FitBatches:
    def __init__(self, framework: str, settings: TrainingSettings, ranks: Ranks, *, asked: bool) -> None:
        self._job = JobBatch.read(settings.batch_size, settings.accumulation, os.environ)
        self.cutter = Cutter(ranks)
        self.cutter.parts = self._job.parts
        self.size_in_force = self._job.size  # or an earlier one, if this has had no effect
        self.growth = 1.0  # of the accumulation, by the shrinks that have had one
        self.accumulates = False  # it keeps the effective batch when the job's size shrinks
        self._settings = settings
        self._ranks = ranks
        self._asked = asked
        self._has_cut = False
        self._report: dict[str, Any] = {"framework": framework}

    def plan(self, own_accumulation: int, loader: Any, before: dict[str, Any], *, accumulates: bool) -> BatchPlan:
        """Call this once `cutter.obstacle` is known. `before` is the plan of the fit's last attempt, as JSON."""
        job = self._job
        seen = Loader(fixed_batch_size(loader), length_of(loader), self._ranks.size)
        plan = plan_batches(job, own_accumulation, seen, before, asked=self._asked, can_cut=not self.cutter.obstacle)
        if not accumulates:
            plan = plan._replace(accumulation=own_accumulation)
        self.cutter.parts = plan.parts
        self.size_in_force = plan.size_in_force
        self.growth = job.growth * plan.accumulation_in_force / job.accumulation
        self.accumulates = accumulates and (self._asked or job.must_grow)
        self._report.update(size=plan.size_in_force, accumulation=plan.accumulation_in_force)
        if self._asked and plan.size_in_force == job.size:
            self._compare_with_the_job(plan.accumulation, own_accumulation, seen.batch_size)
        return plan

    def _compare_with_the_job(self, accumulation: int, own_accumulation: int, own_size: int | None) -> None:
        if accumulation != own_accumulation:
            self._ranks.tell(f"The job's accumulation, {accumulation}, replaces the program's, {own_accumulation}.")
        size = self._settings.batch_size
        ranks = self._ranks.size if self._settings.batch_scope == "global" else 1
        if size and own_size and own_size * ranks != size:
            self._ranks.tell(f"The job's batch.size is {size}, but each rank's loader makes batches of {own_size}.")

    def report(self, **more: Any) -> None:
        """As JSON with the fields of `Attachment`."""
        cutter = self.cutter
        parts = cutter.parts if self._has_cut and not cutter.obstacle else 1
        self._report.update(more, parts=parts, obstacle=cutter.obstacle, least_samples=cutter.least_samples)
        program.report_attachment(json.dumps(self._report))

    def in_lockstep(self, parts: list[Part]) -> list[Part]:
        """As many passes on each rank, since a forward pass may hold a collective. All ranks must call this."""
        if not self._has_cut:
            self._has_cut = True
            self.report()  # now, since this very batch may be the one that still doesn't fit
        (most,) = self._ranks.highest(len(parts))
        return [parts[0]._replace(share=0.0)] * (most - len(parts)) + parts

    def refuse_to_cut(self, obstacle: str) -> NoReturn:
        """For what shows only once a batch is cut. Going on would change the experiment, so the attempt ends."""
        self.cutter.obstacle = obstacle
        self.report()
        raise CannotCut(f"clusterrun can't cut this program's batches: {obstacle}.")
