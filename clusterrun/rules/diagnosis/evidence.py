"""All that is known about a failing attempt, and the findings that hangs and crashes share. Pure."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from clusterrun.records.attempt import Cause, Diagnosis
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.log_text import OOMS, Findings, Incident
from clusterrun.rules.ranks import extra_ooms, name_ranks

_MOST_EVIDENCE = 4
_PREDICATES = {
    Cause.OUT_OF_MEMORY: "ran out of memory",
    Cause.HOST_MEMORY: "ran out of host memory",
    Cause.SHARED_MEMORY: "ran out of shared memory",
    Cause.NETWORK: "met a network fault",
    Cause.HARDWARE: "met a hardware fault",
    Cause.NODE_FAILURE: "lost a node",
    Cause.STORAGE: "could not use the disk",
    Cause.BAD_CHECKPOINT: "could not load a checkpoint",
    Cause.RANK_MISMATCH: "got a collective that did not match its own",
    Cause.KILLED: "was killed from outside",
}


@dataclass(frozen=True)
class Evidence:
    ranks: Sequence[Heartbeat]
    logs: Mapping[int, Findings] = field(default_factory=dict)  # by task
    launcher: Findings = field(default_factory=Findings)  # what srun and the workers printed
    working: frozenset[tuple[int, int]] = frozenset()  # ranks that were visibly working just now
    silent: Mapping[int, str] = field(default_factory=dict)  # tasks that did not answer, with their nodes

    def log(self, rank: Heartbeat) -> Findings:
        return self.logs.get(rank.task) or Findings()

    @functools.cached_property
    def _by_task(self) -> dict[int, list[Heartbeat]]:
        members: dict[int, list[Heartbeat]] = {}
        for rank in self.ranks:
            members.setdefault(rank.task, []).append(rank)
        return members

    def authors(self, task: int, incident: Incident | None) -> list[Heartbeat]:
        """Which of a task's ranks a line of its log is about. Empty where it has several and nothing tells."""
        members = self._by_task.get(task, [])
        if len(members) == 1:
            return members
        if incident and (named := [rank for rank in members if rank.rank == incident.rank]):
            return named
        child = self.logs[task].blamed_child if task in self.logs else None
        return members[child : child + 1] if child is not None else []


def finding(
    cause: Cause,
    culprits: Sequence[Heartbeat],
    predicate: str = "",
    evidence: Iterable[str] = (),
    *,
    confirmed: bool = True,
    traceback: str = "",
    advice: str = "",
) -> Diagnosis:
    """A diagnosis whose summary reads "<the culprits> <predicate>"."""
    who = name_ranks(rank.rank for rank in culprits) if culprits else "the program"
    predicate = predicate or _PREDICATES.get(cause, "failed")
    if len({rank.rank for rank in culprits}) > 1:
        predicate = predicate.replace("was ", "were ", 1).replace(" its ", " their ")
    return Diagnosis(
        cause,
        f"{who} {predicate}",
        confirmed=confirmed,
        culprit_ranks=tuple(sorted({rank.rank for rank in culprits})),
        culprit_nodes=tuple(dict.fromkeys(rank.node for rank in culprits)),
        evidence=tuple(dict.fromkeys(evidence))[:_MOST_EVIDENCE],
        traceback=traceback,
        advice=advice,
    )


def quote(ranks: Sequence[Heartbeat], text: str) -> str:
    return f"{name_ranks(rank.rank for rank in ranks)}: {text}" if ranks else text


def out_of_memory(
    culprits: Sequence[Heartbeat],
    predicate: str,
    evidence: Iterable[str],
    *,
    confirmed: bool = True,
    traceback: str = "",
) -> Diagnosis:
    """Unless the memory was never ours to use: then the node is to blame, and not the batch."""
    if crowded := [rank for rank in culprits if rank.gpu_squatters and not rank.steps]:
        squatters = [quote([rank], rank.gpu_squatters) for rank in crowded]
        return finding(Cause.HARDWARE, crowded, "ran out of memory on a GPU that others hold", [*squatters, *evidence])
    return finding(Cause.OUT_OF_MEMORY, culprits, predicate, evidence, confirmed=confirmed, traceback=traceback)


def broken_gpu(scene: Evidence) -> Diagnosis | None:
    broken = [rank for rank in scene.ranks if rank.gpu_fault]
    return finding(Cause.HARDWARE, broken, "", (quote([r], r.gpu_fault) for r in broken)) if broken else None


def fresh_oom(scene: Evidence, suspects: Sequence[Heartbeat]) -> Diagnosis | None:
    """An OOM that one of `suspects` caught since its last step."""
    evidence = {rank.key: (rank, rank.oom) for rank in suspects if rank.oom_fresh}
    for rank in () if evidence else suspects:
        incident = scene.log(rank).last(*OOMS)
        # A program that keeps stepping prints after its mark too; the probe knows whether it stepped since.
        if incident and not rank.ooms and rank in scene.authors(rank.task, incident):
            evidence[rank.key] = rank, incident.line
    return _caught(evidence.values(), "ran out of memory, and the error was swallowed")


def skipped_batch(scene: Evidence) -> Diagnosis | None:
    """An OOM, however old, that some ranks caught and others did not. It explains why they disagree now."""
    evidence = [(rank, rank.oom) for rank in extra_ooms(scene.ranks)]
    if not any(rank.ooms for rank in scene.ranks):
        lines = [(r, [*scene.log(r).earlier_ooms, *filter(None, [scene.log(r).last(*OOMS)])]) for r in scene.ranks]
        if len({bool(found) for _, found in lines}) > 1:
            evidence = [(rank, found[-1].line) for rank, found in lines if found]
    return _caught(evidence, "swallowed an out-of-memory error, and fell out of step with the others")


def _caught(evidence: Iterable[tuple[Heartbeat, str]], predicate: str) -> Diagnosis | None:
    pairs = list(evidence)
    if not pairs:
        return None
    return out_of_memory([rank for rank, _ in pairs], predicate, (quote([rank], text) for rank, text in pairs))


def mismatch(scene: Evidence, culprits: Sequence[Heartbeat], more_evidence: Iterable[str] = ()) -> Diagnosis:
    counts: dict[tuple[int, int], list[Heartbeat]] = {}
    for rank in scene.ranks:
        counts.setdefault((rank.backwards_begun, rank.batches), []).append(rank)
    evidence = [
        quote(ranks, f"began {backwards} backward passes" + (f", took {batches} batches" if batches else ""))
        for (backwards, batches), ranks in sorted(counts.items())
    ]
    predicate = "stopped stepping while the others went on" if culprits else "has ranks in different collectives"
    return finding(Cause.RANK_MISMATCH, culprits, predicate, [*more_evidence, *(evidence if len(counts) > 1 else ())])
