"""The input of every diagnosis: all that is known about a failing attempt."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.log_text import Incident, LogDigest


@dataclass(frozen=True)
class Evidence:
    ranks: Sequence[Heartbeat]
    logs: Mapping[int, LogDigest] = field(default_factory=dict)  # by task
    launcher: LogDigest = field(default_factory=LogDigest)  # what srun and the workers printed
    working: frozenset[tuple[int, int]] = frozenset()  # the keys of the ranks that were visibly working just now
    silent: Mapping[int, str] = field(default_factory=dict)  # tasks that did not answer, with their nodes
    asked_for_gpus: bool = False
    is_one_rank_of_ours: bool = False  # the job has one process, and clusterrun gave it RANK=0

    def log(self, rank: Heartbeat) -> LogDigest:
        return self.logs.get(rank.task) or LogDigest()

    def authors(self, task: int, incident: Incident | None) -> list[Heartbeat]:
        """Which of a task's ranks a line of its log is about. Empty where it has several and nothing tells."""
        members = self._ranks_by_task.get(task, [])
        if len(members) == 1:
            return members
        if incident and (named := [rank for rank in members if rank.rank == incident.rank]):
            return named
        child = self.logs[task].blamed_child if task in self.logs else None
        return members[child : child + 1] if child is not None else []

    @functools.cached_property
    def _ranks_by_task(self) -> dict[int, list[Heartbeat]]:
        members: dict[int, list[Heartbeat]] = {}
        for rank in self.ranks:
            members.setdefault(rank.task, []).append(rank)
        return members
