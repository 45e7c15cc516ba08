"""When something that has no steps to count has been idle for longer than the site's `max_idle`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from clusterrun.probe.durations import format_duration
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause

MAX_IDLE = "the site's max_idle"
_LONGEST_GAP_SECONDS = 30


@dataclass(frozen=True)
class WorkReport:
    """From one node. The counters only rise."""

    tick: int
    busy_ticks: int
    ended: bool = False


class IdleWatch:
    """Idle means on all nodes at once, since one may be waiting for another. A silent node is unknown, not idle."""

    def __init__(self, nodes: int, limit_seconds: float, now: float) -> None:
        self._nodes = nodes
        self._limit_seconds = limit_seconds
        self._worked_at = now
        self._looked_at = now
        self._last: Mapping[int, WorkReport] = {}
        self._at_the_limit: Mapping[int, WorkReport] | None = None

    def is_past_the_limit(self, now: float, reports: Mapping[int, WorkReport]) -> bool:
        """True only once each node that still runs has reported again after the limit, as files may come late."""
        has_worked = _work_in(reports) != _work_in(self._last)
        self._last = reports
        was_away = now - self._looked_at > _LONGEST_GAP_SECONDS  # as when SLURM had suspended the job
        self._looked_at = now
        if has_worked or was_away or len(reports) < self._nodes:
            self._worked_at = now
            self._at_the_limit = None
        if now - self._worked_at <= self._limit_seconds:
            return False
        earlier = self._at_the_limit = self._at_the_limit or reports
        running = [node for node, report in reports.items() if not report.ended]
        return bool(running) and all(reports[node].tick > earlier[node].tick for node in running)


def _work_in(reports: Mapping[int, WorkReport]) -> dict[int, tuple[int, bool]]:
    return {node: (report.busy_ticks, report.ended) for node, report in reports.items()}


def idle_lines(key: str, limit_seconds: float) -> Diagnosis:
    """For the bash lines under one of the job's keys."""
    return Diagnosis(Cause.ERROR, f"`{key}` {_was_idle(limit_seconds)}")


def idle_program(limit_seconds: float) -> Diagnosis:
    return Diagnosis(
        Cause.HANG,
        f"the program, which the probe can't see, {_was_idle(limit_seconds)}",
        hung=True,
        stop_reason="it was idle for longer than the site allows, and nothing shows that a restart would help",
        advice="Find out what it was waiting for. If a wait is part of it, do that outside the job.",
    )


def _was_idle(limit_seconds: float) -> str:
    return f"used no processor, GPU or disk for {format_duration(limit_seconds)}, which is {MAX_IDLE}"
