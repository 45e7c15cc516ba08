"""What a fit makes of the job's batch: its accumulation, and into how many parts it cuts each batch."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple

PARTS_VARIABLE = "CLUSTERRUN_BATCH_PARTS"
FIRST_ACCUMULATION_VARIABLE = "CLUSTERRUN_ACCUMULATION_FIRST"  # the job file's, before any shrink
GROWS_VARIABLE = "CLUSTERRUN_ACCUMULATION_GROWS"  # set where the command takes the size, but not the accumulation


class JobBatch(NamedTuple):
    size: int | None
    accumulation: int
    parts: int
    growth: float  # of the accumulation, by the shrinks so far
    must_grow: bool  # the command doesn't pass that growth on

    @classmethod
    def read(cls, size: int | None, accumulation: int, environment: Mapping[str, str]) -> JobBatch:
        first = int(environment.get(FIRST_ACCUMULATION_VARIABLE, accumulation))
        parts = int(environment.get(PARTS_VARIABLE, 1))
        return cls(size, accumulation, parts, accumulation / first, GROWS_VARIABLE in environment)


class Loader(NamedTuple):
    """The program's training loader. None stands for unknown."""

    batch_size: int | None
    batches: int | None
    ranks: int


class BatchPlan(NamedTuple):
    accumulation: int  # for the framework
    parts: int
    size_in_force: int | None  # the job's size and accumulation that the loader's batches go with
    accumulation_in_force: int
    loader: Loader

    def as_json(self) -> dict[str, Any]:
        return {**self._asdict(), "loader": list(self.loader)}


def plan_batches(
    job: JobBatch, own_accumulation: int, loader: Loader, before: Mapping[str, Any], *, asked: bool, can_cut: bool
) -> BatchPlan:
    """`before` is the JSON of this fit's plan in its last attempt. `asked` says that the program has the added line."""
    size_before = before.get("size_in_force")
    if can_cut and job.size and size_before and job.size < size_before and _is_as_before(loader, before["loader"]):
        # The smaller size had no effect. Nothing has been trained with it yet, so the experiment is still the same.
        parts = job.parts * math.ceil(size_before / job.size)
        return BatchPlan(before["accumulation"], parts, size_before, before["accumulation_in_force"], loader)
    accumulation = own_accumulation
    if job.size and asked:
        accumulation = job.accumulation
    elif job.must_grow:
        accumulation = max(1, round(own_accumulation * job.growth))
    return BatchPlan(accumulation, job.parts, job.size, job.accumulation, loader)


def _is_as_before(loader: Loader, before: list[Any]) -> bool:
    # A stream that makes its own batches is read one at a time, whatever their size.
    return loader == Loader(*before) and bool(loader.batches or (loader.batch_size or 0) > 1)
