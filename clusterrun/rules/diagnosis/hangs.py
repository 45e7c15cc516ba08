"""Why a job hangs, and on which rank. Pure. Evidence comes first, then who is not waiting for anyone."""

from __future__ import annotations

from dataclasses import replace

from clusterrun.probe.activity import Activity
from clusterrun.records.attempt import Cause, Diagnosis
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.evidence import Evidence, broken_gpu, finding, fresh_oom, mismatch, quote, skipped_batch
from clusterrun.rules.ranks import disagree, fewest_collectives, has_left, name_ranks, out_of_line, place

_LOGGED_CAUSES = (Cause.HARDWARE, Cause.STORAGE, Cause.SHARED_MEMORY, Cause.HOST_MEMORY, Cause.NETWORK)


def diagnose_hang(scene: Evidence, stall: str) -> Diagnosis:
    """`stall` says which deadline passed, as the first piece of evidence."""
    awaited = [rank for rank in scene.ranks if not rank.call and not has_left(rank)]
    found = (
        _silent(scene)
        or broken_gpu(scene)
        or _stopped(scene)
        or _stuck_after_an_error(scene)
        or fresh_oom(scene, [r for r in awaited or scene.ranks if r.activity is not Activity.DATA])
        or _logged(scene)
        or _child_killed_for_memory(awaited)
        or (_held_up_by(scene, awaited) if awaited else _all_waiting(scene))
    )
    return replace(found, hung=True, evidence=(stall, *found.evidence))


def _silent(scene: Evidence) -> Diagnosis | None:
    if not scene.silent:
        return None
    nodes = tuple(dict.fromkeys(scene.silent.values()))
    ranks = sorted({rank.rank for rank in scene.ranks if rank.task in scene.silent} or scene.silent)
    summary = f"no heartbeat comes from {name_ranks(ranks)} on {', '.join(nodes[:4])}, and the others are held up"
    return Diagnosis(Cause.NODE_FAILURE, summary, confirmed=False, culprit_ranks=tuple(ranks), culprit_nodes=nodes)


def _stopped(scene: Evidence) -> Diagnosis | None:
    stopped = [rank for rank in scene.ranks if rank.activity is Activity.STOPPED]
    return finding(Cause.KILLED, stopped, "was stopped by a signal, and never continued") if stopped else None


def _stuck_after_an_error(scene: Evidence) -> Diagnosis | None:
    """A rank whose program has failed, but which waits in a `finally` block, or for a thread at its exit."""
    for rank in scene.ranks:
        fault = scene.log(rank).fault
        if rank.activity is Activity.EXITING and fault and fault.traceback:
            cause = fault.meaning if isinstance(fault.meaning, Cause) else Cause.ERROR
            return finding(cause, [rank], "", [quote([rank], fault.line)], traceback=fault.traceback)
    handling = [rank for rank in scene.ranks if rank.handling and rank.call and not rank.oom_fresh]
    if handling and disagree(scene.ranks):
        evidence = (quote([rank], rank.handling) for rank in handling)
        return finding(Cause.ERROR, handling, "raised an error, then waited for the others while handling it", evidence)
    return None


def _logged(scene: Evidence) -> Diagnosis | None:
    for cause in _LOGGED_CAUSES:
        lines = {task: incident for task, log in scene.logs.items() if (incident := log.last(cause))}
        if lines:
            authors = {task: scene.authors(task, incident) for task, incident in lines.items()}
            evidence = (quote(authors[task], incident.line) for task, incident in lines.items())
            return finding(cause, [rank for ranks in authors.values() for rank in ranks], "", evidence)
    return None


def _child_killed_for_memory(awaited: list[Heartbeat]) -> Diagnosis | None:
    bereft = [rank for rank in awaited if rank.host_oom_kills]
    if not bereft:
        return None
    evidence = ["the kernel has killed a process in the job's cgroup for lack of memory"]
    return finding(Cause.HOST_MEMORY, bereft, "was waiting for a process that is gone", evidence, confirmed=False)


def _held_up_by(scene: Evidence, awaited: list[Heartbeat]) -> Diagnosis:
    if any(rank.call == "init_process_group" for rank in scene.ranks):
        return finding(Cause.NETWORK, awaited, "never joined the process group", confirmed=False)
    if starved := [rank for rank in awaited if rank.activity is Activity.DATA]:
        return finding(Cause.DATA_STALL, starved, "got no batch from its data loader")
    # Beside a rank that is frozen in mid-step, one that idles between steps is just not waiting in a way we know.
    frozen = [rank for rank in awaited if rank.activity is not Activity.OTHER or rank.holds_gil]
    culprits = frozen or fewest_collectives(awaited) or awaited
    predicate = f"was stuck {place(culprits[0])}"
    everyone = len(culprits) == len(scene.ranks) > 1
    return finding(Cause.HANG, [] if everyone else culprits, predicate, confirmed=False)


def _all_waiting(scene: Evidence) -> Diagnosis:
    ranks = scene.ranks
    if all(map(has_left, ranks)):
        lingering = [rank for rank in ranks if rank.live]
        advice = "Make that thread a daemon, or join it before the program ends. Training itself may be complete."
        return finding(Cause.ERROR, lingering, "reached its end, but a thread kept it from exiting", advice=advice)
    if all(rank.call == "init_process_group" for rank in ranks):
        return finding(Cause.NETWORK, [], "has ranks that could not reach one another", confirmed=False)
    places: dict[str, list[Heartbeat]] = {}
    for rank in ranks:
        places.setdefault(place(rank), []).append(rank)
    evidence = [quote(members, where) for where, members in places.items()]
    if disagree(ranks):
        return skipped_batch(scene) or mismatch(scene, out_of_line(ranks), evidence)
    laggards = fewest_collectives(ranks)
    predicate = "entered fewer collectives than the others" if laggards else "has every rank waiting for another"
    return finding(Cause.HANG, laggards, predicate, evidence, confirmed=False)
