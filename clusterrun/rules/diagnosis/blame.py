"""How a diagnosis is worded, and the rules that hangs and crashes share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.words import Wording
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.log_text import OOMS, Incident
from clusterrun.rules.ranks import extra_ooms, name_ranks

_MOST_LINES = 4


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


def broken_gpu(evidence: Evidence) -> Diagnosis | None:
    broken = [rank for rank in evidence.ranks if rank.gpu_fault]
    if not broken:
        return None
    return blame(Cause.HARDWARE, broken, (quote([rank], rank.gpu_fault) for rank in broken))


def fresh_oom(evidence: Evidence, suspects: Sequence[Heartbeat]) -> Diagnosis | None:
    """An OOM that one of `suspects` caught since its last step, as the probe or else its log tells."""
    caught = [(rank, rank.oom) for rank in suspects if rank.oom_fresh]
    if not caught:
        for rank in suspects:
            incident = evidence.log(rank).last(*OOMS)
            # Where the probe has seen an OOM, it also knows that the rank has stepped since.
            if incident and not rank.ooms and rank in evidence.authors(rank.task, incident):
                caught.append((rank, incident.line))
    return _swallowed(caught, Wording("ran out of memory, and the error was swallowed"))


def skipped_batch(evidence: Evidence) -> Diagnosis | None:
    """An OOM, however old, that some ranks caught and others did not. It explains why they disagree now."""
    if any(rank.ooms for rank in evidence.ranks):
        caught = [(rank, rank.oom) for rank in extra_ooms(evidence.ranks)]
    else:
        caught = [(rank, incident.line) for rank in evidence.ranks if (incident := _last_logged_oom(evidence, rank))]
        if len(caught) == len(evidence.ranks):
            return None  # what all ranks did sets none apart
    return _swallowed(caught, Wording("swallowed an out-of-memory error, and fell out of step with the others"))


def mismatch(evidence: Evidence, culprits: Sequence[Heartbeat], lines: Iterable[str] = ()) -> Diagnosis:
    by_counts: dict[tuple[int, int], list[Heartbeat]] = {}
    for rank in evidence.ranks:
        by_counts.setdefault((rank.backwards_begun, rank.batches), []).append(rank)
    lines = list(lines)
    if len(by_counts) > 1:
        for (backwards, batches), ranks in sorted(by_counts.items()):
            took = f", took {batches} batches" if batches else ""
            lines.append(quote(ranks, f"began {backwards} backward passes{took}"))
    text = "stopped stepping while the others went on" if culprits else "has ranks in different collectives"
    return blame(Cause.RANK_MISMATCH, culprits, lines, wording=Wording(text))


def _last_logged_oom(evidence: Evidence, rank: Heartbeat) -> Incident | None:
    log = evidence.log(rank)
    return log.last(*OOMS) or next(reversed(log.earlier_ooms), None)


def _swallowed(caught: Sequence[tuple[Heartbeat, str]], wording: Wording) -> Diagnosis | None:
    if not caught:
        return None
    return out_of_memory([rank for rank, _ in caught], (quote([rank], text) for rank, text in caught), wording=wording)
