"""Adds to a diagnosis what surrounds the fault: where in the program it came, and what was said just before it.

`rules/hindsight.py` holds these against the attempts before.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from clusterrun.records.attempt import Diagnosis, Shortage, Stage
from clusterrun.records.causes import Cause, Remedy
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.lone_rank import advice_for_a_lone_rank

_AMOUNT = r"([\d.]+) (bytes|[KMGT]iB)"
_ASKED = re.compile(rf"(?i)tried to allocate {_AMOUNT}")
_CAPACITY = re.compile(rf"total capacity of {_AMOUNT}|{_AMOUNT} total capacity")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_IN_A_MODEL = re.compile(r", in (forward|_call_impl)$", re.MULTILINE)
_WHEN = {
    Stage.BEFORE_DATA: "before any batch was loaded",
    Stage.VALIDATION: "in validation",
    Stage.AFTER_TRAINING: "after the training loop",
}


def with_circumstances(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    culprits = [rank for rank in evidence.ranks if rank.rank in diagnosis.culprit_ranks]
    stage = _stage(diagnosis, culprits, evidence.ranks)
    summary = diagnosis.summary
    if stage and diagnosis.cause.traits.remedy is Remedy.SHRINK:
        summary = re.sub(r"ran out of (\w+ )?memory", rf"\g<0> {_WHEN[stage]}", summary, count=1)
    elif stage and diagnosis.cause is Cause.HANG:
        summary = summary.replace("between steps", _WHEN[stage])
    speaker = next(iter(culprits or evidence.ranks), None)
    return replace(
        diagnosis,
        summary=summary,
        advice=advice_for_a_lone_rank(diagnosis, evidence) or diagnosis.advice,
        stage=stage,
        shortage=_shortage(culprits[0]) if culprits and diagnosis.cause is Cause.OUT_OF_MEMORY else Shortage(),
        warnings=evidence.log(speaker).warnings if speaker else (),
    )


def _stage(diagnosis: Diagnosis, culprits: Sequence[Heartbeat], ranks: Sequence[Heartbeat]) -> Stage | None:
    if diagnosis.cause.traits.remedy is Remedy.SHRINK:
        has_had_data = any(rank.batches_asked or rank.passes or rank.backwards_begun or rank.steps for rank in ranks)
        if any(rank.sees_torch for rank in ranks) and not (has_had_data or _IN_A_MODEL.search(diagnosis.traceback)):
            return Stage.BEFORE_DATA
        if culprits and all(_ran_out_in_validation(rank) for rank in culprits):
            return Stage.VALIDATION
    if (culprits or ranks) and all(rank.left_loop or rank.ran_to_its_end for rank in culprits or ranks):
        return Stage.AFTER_TRAINING if any(rank.backwards_begun for rank in ranks) else None
    return None


def _ran_out_in_validation(rank: Heartbeat) -> bool:
    return rank.oom_fresh and rank.oom_outside_training and bool(rank.backwards_begun or rank.batches)


def _shortage(rank: Heartbeat) -> Shortage:
    if not rank.oom_fresh:
        return Shortage()
    on_the_host = "CPUAllocator" in rank.oom
    return Shortage(
        asked_bytes=_bytes(_ASKED.search(rank.oom)),
        total_bytes=rank.host_bytes if on_the_host else _bytes(_CAPACITY.search(rank.oom)),
        on_the_host=on_the_host,
        samples=tuple(int(word) for word in rank.oom_samples.split() if word.isdecimal()),
        validation_batch=rank.oom_batch,
    )


def _bytes(found: re.Match[str] | None) -> int:
    if found is None:
        return 0
    number, unit = filter(None, found.groups())
    return round(float(number) * _UNITS.get(unit, 0)) if number.count(".") < 2 and number != "." else 0
