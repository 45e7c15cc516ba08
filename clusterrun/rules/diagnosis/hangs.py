"""Why a job hangs, and on which rank.

`diagnose_hang` tries its rules in order, and the first that finds something wins. Hard evidence comes first: a silent
node, a broken GPU, an OOM, a line in a log. Without any, the culprit is the rank that waits for nobody.
"""

from __future__ import annotations

from dataclasses import replace

from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.words import Wording
from clusterrun.rules.diagnosis.blame import as_passing, blame, broken_gpu, cause_of, fresh_oom, quote, skipped_batch
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.mismatches import describe_collectives, mismatch, ran_short
from clusterrun.rules.diagnosis.signatures import Sign
from clusterrun.rules.ranks import disagree, has_left, name_ranks, out_of_line, place
from clusterrun.rules.stalls.collectives import holding_up


def diagnose_hang(evidence: Evidence, stall: str) -> Diagnosis:
    """`stall` says which deadline passed. It becomes the first line of the diagnosis's evidence."""
    awaited = [rank for rank in evidence.ranks if not rank.call and not has_left(rank)]
    oom_suspects = [rank for rank in awaited or evidence.ranks if rank.activity is not Activity.DATA]
    found = (
        _silent_nodes(evidence)
        or broken_gpu(evidence)
        or _stopped_by_a_signal(evidence)
        or _stuck_after_an_error(evidence)
        or fresh_oom(evidence, oom_suspects)
        or _named_in_a_log(evidence)
        or _child_killed_for_memory(awaited)
        or (_held_up_by(evidence, awaited) if awaited else _all_waiting(evidence))
    )
    return replace(found, hung=True, evidence=(stall, *found.evidence))


def _silent_nodes(evidence: Evidence) -> Diagnosis | None:
    if not evidence.silent:
        return None
    nodes = tuple(dict.fromkeys(evidence.silent.values()))
    ranks = sorted({rank.rank for rank in evidence.ranks if rank.task in evidence.silent} or evidence.silent)
    summary = f"no heartbeat comes from {name_ranks(ranks)} on {', '.join(nodes[:4])}, and the others are held up"
    return Diagnosis(Cause.NODE_FAILURE, summary, confirmed=False, culprit_ranks=tuple(ranks), culprit_nodes=nodes)


def _stopped_by_a_signal(evidence: Evidence) -> Diagnosis | None:
    stopped = [rank for rank in evidence.ranks if rank.activity is Activity.STOPPED]
    if not stopped:
        return None
    wording = Wording("was stopped by a signal, and never continued", "were stopped by a signal, and never continued")
    return blame(Cause.KILLED, stopped, wording=wording)


def _stuck_after_an_error(evidence: Evidence) -> Diagnosis | None:
    """A rank whose program has failed, but which waits in a `finally` block, or for a thread at its exit."""
    for rank in evidence.ranks:
        fault = evidence.log(rank).fault
        if rank.activity is Activity.EXITING and fault and fault.traceback:
            cause = cause_of(fault.meaning, evidence)
            found = blame(cause, [rank], [quote([rank], fault.line)], traceback=fault.traceback)
            return as_passing(found) if fault.meaning is Sign.PASSING_STORAGE else found
    handling = [rank for rank in evidence.ranks if rank.handling and rank.call and not rank.oom_fresh]
    if handling and disagree(evidence.ranks):
        wording = Wording("raised an error, then waited for the others while handling it")
        return blame(Cause.ERROR, handling, (quote([rank], rank.handling) for rank in handling), wording=wording)
    return None


def _named_in_a_log(evidence: Evidence) -> Diagnosis | None:
    for cause in Cause:
        if not cause.traits.explains_a_hang:
            continue
        meanings = (cause, Sign.PASSING_STORAGE) if cause is Cause.STORAGE else (cause,)
        incidents = {task: incident for task, log in evidence.logs.items() if (incident := log.last(*meanings))}
        if incidents:
            authors = {task: evidence.authors(task, incident) for task, incident in incidents.items()}
            lines = (quote(authors[task], incident.line) for task, incident in incidents.items())
            culprits = [rank for ranks in authors.values() for rank in ranks]
            found = blame(cause, culprits, lines, confirmed=False)  # the program may have survived what it logged
            passes = all(incident.meaning is Sign.PASSING_STORAGE for incident in incidents.values())
            return as_passing(found) if passes else found
    return None


def _child_killed_for_memory(awaited: list[Heartbeat]) -> Diagnosis | None:
    ranks_with_a_kill = [rank for rank in awaited if rank.host_oom_kills]
    if not ranks_with_a_kill:
        return None
    lines = ["the kernel has killed a process in the job's cgroup for lack of memory"]
    wording = Wording("was waiting for a process that is gone", "were waiting for a process that is gone")
    return blame(Cause.HOST_MEMORY, ranks_with_a_kill, lines, wording=wording, confirmed=False)


def _held_up_by(evidence: Evidence, awaited: list[Heartbeat]) -> Diagnosis:
    if any(rank.call == "init_process_group" for rank in evidence.ranks):
        return blame(Cause.NETWORK, awaited, wording=Wording("never joined the process group"), confirmed=False)
    is_awaited = any(rank.call for rank in evidence.ranks)
    if is_awaited and ran_short(evidence.ranks, awaited) and any(rank.left_loop for rank in awaited):
        return skipped_batch(evidence) or mismatch(evidence, awaited)
    if without_data := [rank for rank in awaited if rank.activity is Activity.DATA]:
        return blame(Cause.DATA_STALL, without_data)
    # A rank that idles between steps may be waiting in a way that we don't know, so one in mid-step goes first.
    frozen = [rank for rank in awaited if rank.activity is not Activity.OTHER or rank.holds_gil]
    culprits = frozen or holding_up(awaited) or awaited
    where = place(culprits[0])
    if len(culprits) == len(evidence.ranks) > 1:
        culprits = []  # what is true of every rank points at none
    wording = Wording(f"was stuck {where}", f"were stuck {where}")
    return blame(Cause.HANG, culprits, describe_collectives(evidence.ranks), wording=wording, confirmed=False)


def _all_waiting(evidence: Evidence) -> Diagnosis:
    ranks = evidence.ranks
    if all(map(has_left, ranks)):
        wording = Wording(
            "reached its end, but a thread kept it from exiting",
            "reached their end, but a thread kept them from exiting",
        )
        advice = "Make that thread a daemon, or join it before the program ends. Training itself may be complete."
        return blame(Cause.ERROR, [rank for rank in ranks if rank.live], wording=wording, advice=advice)
    if all(rank.call == "init_process_group" for rank in ranks):
        return blame(Cause.NETWORK, [], wording=Wording("has ranks that could not reach one another"), confirmed=False)
    if disagree(ranks):
        return skipped_batch(evidence) or mismatch(evidence, out_of_line(ranks))
    by_place: dict[str, list[Heartbeat]] = {}
    for rank in ranks:
        by_place.setdefault(place(rank), []).append(rank)
    lines = [*describe_collectives(ranks), *(quote(members, where) for where, members in by_place.items())]
    behind = holding_up(ranks)
    text = "entered fewer collectives than the others" if behind else "has every rank waiting for another"
    return blame(Cause.HANG, behind, lines, wording=Wording(text), confirmed=False)
