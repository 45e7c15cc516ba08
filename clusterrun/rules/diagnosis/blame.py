"""How a diagnosis is worded, and the rules that hangs and crashes share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.words import Wording
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.log_text import OOMS, Incident
from clusterrun.rules.diagnosis.signatures import Meaning, Sign
from clusterrun.rules.ranks import extra_ooms, name_ranks

_MOST_LINES = 6


def blame(
    cause: Cause,
    culprits: Sequence[Heartbeat],
    lines: Iterable[str] = (),
    *,
    wording: Wording | None = None,
    confirmed: bool = True,
    traceback: str = "",
    advice: str = "",
) -> Diagnosis:
    """A diagnosis whose summary names the culprits, and goes on with `wording` or else with the cause's own."""
    ranks = sorted({rank.rank for rank in culprits})
    who = name_ranks(ranks) if ranks else "the program"
    return Diagnosis(
        cause,
        f"{who} {(wording or cause.traits.wording).about(len(ranks))}",
        confirmed=confirmed,
        culprit_ranks=tuple(ranks),
        culprit_nodes=tuple(dict.fromkeys(rank.node for rank in culprits)),
        evidence=tuple(dict.fromkeys(lines))[:_MOST_LINES],
        traceback=traceback,
        advice=advice,
    )


def quote(ranks: Sequence[Heartbeat], text: str) -> str:
    return f"{name_ranks(rank.rank for rank in ranks)}: {text}" if ranks else text


def out_of_memory(
    culprits: Sequence[Heartbeat],
    lines: Iterable[str],
    *,
    wording: Wording | None = None,
    confirmed: bool = True,
    traceback: str = "",
) -> Diagnosis:
    """Blames the batch. Where others held the GPU's memory before the first step, it blames the node."""
    if crowded := [rank for rank in culprits if rank.gpu_squatters and not rank.steps]:
        holders = [quote([rank], rank.gpu_squatters) for rank in crowded]
        wording = Wording("ran out of memory on a GPU that others hold")
        return blame(Cause.HARDWARE, crowded, [*holders, *lines], wording=wording)
    return blame(Cause.OUT_OF_MEMORY, culprits, lines, wording=wording, confirmed=confirmed, traceback=traceback)


def cause_of(meaning: Meaning, evidence: Evidence) -> Cause:
    """The cause for which a log's line stands."""
    if meaning is Sign.NO_GPU and evidence.asked_for_gpus:
        return Cause.HARDWARE
    if meaning is Sign.PASSING_STORAGE:
        return Cause.STORAGE
    return meaning if isinstance(meaning, Cause) else Cause.ERROR


def as_passing(diagnosis: Diagnosis) -> Diagnosis:
    advice = "The file server dropped a handle or a connection. If that keeps happening, tell your admins."
    return replace(diagnosis, may_pass=True, advice=advice)


def broken_gpu(evidence: Evidence) -> Diagnosis | None:
    broken = [rank for rank in evidence.ranks if rank.gpu_fault]
    if not broken:
        return None
    return blame(Cause.HARDWARE, broken, (quote([rank], rank.gpu_fault) for rank in broken))


def fresh_oom(evidence: Evidence, suspects: Sequence[Heartbeat]) -> Diagnosis | None:
    """An OOM that one of `suspects` caught since its last step. A log's word alone is only a suspicion."""
    wording = Wording("ran out of memory, and the error was swallowed")
    if caught := [rank for rank in suspects if rank.oom_fresh]:
        is_awaited = any(rank.call for rank in evidence.ranks)
        confirmed = not all(_may_have_gone_on(rank, is_awaited=is_awaited) for rank in caught)
        return _swallowed([(rank, rank.oom) for rank in caught], wording, confirmed=confirmed)
    logged = []
    for rank in suspects:
        incident = evidence.log(rank).last(*OOMS)
        # Where the probe has seen an OOM, it also knows that the rank has stepped since.
        if incident and not rank.ooms and rank in evidence.authors(rank.task, incident):
            logged.append((rank, incident.line))
    return _swallowed(logged, wording, confirmed=False)


def skipped_batch(evidence: Evidence) -> Diagnosis | None:
    """An OOM, however old, that some ranks caught and others did not. It explains why they disagree now."""
    wording = Wording("swallowed an out-of-memory error, and fell out of step with the others")
    if any(rank.ooms for rank in evidence.ranks):
        return _swallowed([(rank, rank.oom) for rank in extra_ooms(evidence.ranks)], wording, confirmed=True)
    logged = [(rank, incident.line) for rank in evidence.ranks if (incident := _last_logged_oom(evidence, rank))]
    # What all ranks did sets none apart.
    return _swallowed(logged, wording, confirmed=False) if len(logged) < len(evidence.ranks) else None


def _may_have_gone_on(rank: Heartbeat, *, is_awaited: bool) -> bool:
    """Whether the rank has left both the step and the handler, so that something else may hold it now."""
    is_between_steps = rank.activity is Activity.OTHER and not rank.call and not rank.handling
    return is_between_steps and (rank.oom_outside_training or not is_awaited)


def _last_logged_oom(evidence: Evidence, rank: Heartbeat) -> Incident | None:
    log = evidence.log(rank)
    return log.last(*OOMS) or next(reversed(log.earlier_ooms), None)


def _swallowed(caught: Sequence[tuple[Heartbeat, str]], wording: Wording, *, confirmed: bool) -> Diagnosis | None:
    if not caught:
        return None
    lines = (quote([rank], text) for rank, text in caught)
    return out_of_memory([rank for rank, _ in caught], lines, wording=wording, confirmed=confirmed)
