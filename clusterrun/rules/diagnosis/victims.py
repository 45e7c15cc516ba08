"""Why a program died in which no rank had a fault of its own, going by what its victims complained of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.words import Wording
from clusterrun.rules.diagnosis.blame import (
    blame,
    fresh_oom,
    quote,
    skipped_batch,
)
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.hangs import diagnose_hang
from clusterrun.rules.diagnosis.mismatches import mismatch
from clusterrun.rules.diagnosis.signatures import Sign
from clusterrun.rules.ranks import behind, has_left


def diagnose_victims(evidence: Evidence, before: Sequence[Heartbeat]) -> Diagnosis:
    """For a crash in which no rank turned out to have a fault of its own. `before` is the job before any exit."""
    complaints = {task: log.complaint for task, log in evidence.logs.items() if log.complaint}
    if evidence.silent or not complaints:
        return _lost_workers(evidence)
    authors = {task: evidence.authors(task, complaint) for task, complaint in complaints.items()}
    lines = {task: quote(authors[task], complaint.line) for task, complaint in complaints.items()}

    if timed_out := [task for task, complaint in complaints.items() if complaint.meaning is Sign.TIMEOUT]:
        # A rank that timed out was waiting, even if the last look at it showed otherwise.
        waiting = {rank.key for task in timed_out for rank in authors[task]}
        ranks = [
            replace(rank, call=rank.call or "a collective") if rank.key in waiting else rank
            for rank in before or evidence.ranks
        ]
        return _timed_out(replace(evidence, ranks=ranks), lines[timed_out[0]])
    if found := fresh_oom(evidence, evidence.ranks) or skipped_batch(evidence):
        return found

    # A launcher hides its ranks' exit codes. One that has left in silence, with fewer steps, ended early.
    complaining = {rank.key for ranks in authors.values() for rank in ranks}
    early = [rank for rank in behind(evidence.ranks) if has_left(rank) and rank.key not in complaining]
    if complaining and early:
        return mismatch(evidence, early)
    wording = Wording("lost the connection between its ranks")
    return blame(Cause.NETWORK, [], lines.values(), wording=wording, confirmed=False)


def _timed_out(evidence: Evidence, complaint: str) -> Diagnosis:
    """The process group gave up on a rank. That is a hang, unless the rank was working."""
    awaited = [rank for rank in evidence.ranks if not rank.call and not has_left(rank)]
    healthy = [
        rank
        for rank in awaited
        if rank.key in evidence.working or rank.phase_timeout or rank.activity is Activity.UNSEEN
    ]
    if not healthy:
        return diagnose_hang(evidence, complaint)
    wording = Wording(
        "was still working when the process group timed out", "were still working when the process group timed out"
    )
    advice = (
        "Raise the process group's timeout, as in init_process_group(..., timeout=timedelta(hours=2)), "
        "to more than the time that the others must wait."
    )
    return blame(Cause.ERROR, healthy, [complaint], wording=wording, advice=advice)


def _lost_workers(evidence: Evidence) -> Diagnosis:
    last_lines = evidence.launcher.last_lines
    if not evidence.ranks:
        summary = "the workers could not be started"
        return Diagnosis(Cause.ERROR, summary, evidence=tuple(last_lines.splitlines()[-1:]), traceback=last_lines)
    lost = [rank for rank in evidence.ranks if rank.task in evidence.silent]
    fault = evidence.launcher.fault
    if fault and isinstance(fault.meaning, Cause) and fault.meaning in (Cause.NODE_FAILURE, Cause.STORAGE):
        return blame(fault.meaning, lost, [fault.line])
    culprits = lost if len(lost) < len(evidence.ranks) else []
    wording = Wording("lost its workers", "lost their workers")
    return blame(Cause.KILLED, culprits, last_lines.splitlines()[-2:], wording=wording, confirmed=False)
