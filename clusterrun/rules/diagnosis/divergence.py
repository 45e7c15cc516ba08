"""Whether the weights have diverged, from what each rank's probe has found."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields, replace

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.divergence import Finding
from clusterrun.records.heartbeat import Heartbeat

_MOST_RANKS_WITH_SAMPLES = 8
_OCCASIONS = {
    "save": "The program was about to save them.",
    "removal": "The program was about to overwrite or delete a finite checkpoint.",
    "training": "The program went on training with them, and did not roll back.",
    "exit": "The program ended with them.",
}


def diagnose_divergence(ranks: Sequence[Heartbeat], *, has_ended: bool = False) -> Diagnosis | None:
    """None while the program may yet roll back.

    A process that exits with such weights counts only once the command `has_ended`: another may train after it. So
    does a suspicion that was never lifted, as a forked process runs no exit handler.
    """
    findings = {rank.rank: finding for rank in ranks if (finding := _finding(rank))}
    certain = [each for each in findings.values() if has_ended or each.occasion not in ("", "exit")]
    if not certain:
        return None
    first = min(findings.values(), key=lambda each: (each.step, -(each.finite_step or 0)))
    kept = _what_is_kept([*certain, *findings.values()])
    evidence = [_OCCASIONS.get(certain[0].occasion or "exit", "")]
    if first.spoiled_tensors:
        evidence.append(f"{first.spoiled_tensors} of {first.tensors} parameter tensors hold NaN or infinity.")
    if first.finite_step is not None:
        evidence.append(f"All were last seen finite {_after(first.finite_step)}.")
    with_samples = [(rank, each) for rank, each in findings.items() if each.samples and each.step == first.step]
    evidence += [_samples(rank, each) for rank, each in with_samples[:_MOST_RANKS_WITH_SAMPLES]]
    return Diagnosis(Cause.DIVERGED, f"{_what_happened(first)}; {kept}", evidence=tuple(filter(None, evidence)))


def blame_divergence(ranks: Sequence[Heartbeat], ending: Diagnosis | None) -> Diagnosis | None:
    """The divergence that is behind an attempt's `ending`, if one is. An `ending` of None is a program's success."""
    if ending and ending.cause is Cause.CANCELLED:
        return None
    if ending and ending.cause is Cause.DIVERGED:
        return ending
    if running := diagnose_divergence(ranks):
        return running
    # After any other fault the run goes back to a checkpoint, and those are finite.
    if ending and ending.cause is not Cause.ERROR:
        return None
    divergence = diagnose_divergence(ranks, has_ended=True)
    if divergence and ending:
        evidence = (*divergence.evidence, f"Then {ending.summary}.", *ending.evidence)
        return replace(divergence, evidence=evidence, traceback=ending.traceback)
    return divergence


def _finding(rank: Heartbeat) -> Finding | None:
    if not rank.divergence:
        return None
    try:
        found = json.loads(rank.divergence)
    except ValueError:  # it is being written
        return None
    finding = Finding(**{field.name: found[field.name] for field in fields(Finding) if field.name in found})
    return replace(finding, samples=tuple(finding.samples))


def _what_happened(finding: Finding) -> str:
    if finding.from_start:
        return "the weights were NaN before training began"
    preposition = "in" if finding.finite_step == finding.step - 1 else "by"
    scope = "" if finding.counts_whole_run else " of the attempt"
    return f"the weights became non-finite {preposition} step {finding.step}{scope}"


def _what_is_kept(findings: Sequence[Finding]) -> str:
    known = [each for each in findings if each.checkpoint]
    if not known:
        return "no finite checkpoint was seen"
    best = min(known, key=lambda each: each.was_loaded)
    if best.was_loaded:
        return f"no checkpoint was seen since it loaded {best.checkpoint}"
    return f"the last finite checkpoint is {best.checkpoint}"


def _after(step: int) -> str:
    return f"after step {step}" if step else "before the first step"


def _samples(rank: int, finding: Finding) -> str:
    more = finding.sample_count - len(finding.samples)
    rest = f" and {more} more" if more else ""
    return f"In step {finding.step}, rank {rank} had the samples {', '.join(map(str, finding.samples))}{rest}."
