"""Why a program died, and on which rank. Pure. The first rank to exit is often a victim."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import replace

from clusterrun.probe.activity import Activity
from clusterrun.records.attempt import Cause, Diagnosis
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.evidence import (
    Evidence,
    broken_gpu,
    finding,
    fresh_oom,
    mismatch,
    out_of_memory,
    quote,
    skipped_batch,
)
from clusterrun.rules.diagnosis.hangs import diagnose_hang
from clusterrun.rules.diagnosis.log_text import Incident
from clusterrun.rules.diagnosis.signatures import Meaning, Sign
from clusterrun.rules.ranks import behind, fatal_signal, has_left

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
# Where ranks fail in several ways at once, the earlier here is the likelier root of the later.
_ROOTS: tuple[Meaning, ...] = (
    Cause.HARDWARE,
    Cause.NODE_FAILURE,
    Cause.STORAGE,
    Cause.HOST_MEMORY,
    Cause.SHARED_MEMORY,
    Cause.OUT_OF_MEMORY,
    Cause.BAD_CHECKPOINT,
    Cause.KILLED,
    Cause.NETWORK,
    Cause.DATA_STALL,
    Cause.HANG,
    Cause.ERROR,
    Sign.UNREDUCED,
    Cause.RANK_MISMATCH,
)


def diagnose_crash(scene: Evidence) -> Diagnosis | None:
    """None while only victims have spoken: the culprit may still be on its way out."""
    faults = _faults(scene)
    if found := _host_memory(scene, faults) or broken_gpu(scene):
        return found
    for meaning in _ROOTS:
        if same := {task: fault for task, fault in faults.items() if fault.meaning is meaning}:
            return _from_faults(scene, meaning, same)
    finished = [rank for rank in scene.ranks if rank.exit_code == 0]
    if finished and any(rank.exit_code for rank in scene.ranks):
        return skipped_batch(scene) or mismatch(scene, finished, [quote(finished, "exited with status 0")])
    return None


def diagnose_victims(scene: Evidence, before: Sequence[Heartbeat]) -> Diagnosis:
    """For a crash in which no rank turned out to have a fault of its own. `before` is the job before any exit."""
    complaints = {task: c for task, log in scene.logs.items() if (c := log.complaint)}
    evidence = [quote(scene.authors(task, complaint), complaint.line) for task, complaint in complaints.items()]
    if scene.silent or not complaints:
        return _lost_workers(scene)
    speakers = {rank.key for task, complaint in complaints.items() for rank in scene.authors(task, complaint)}
    if impatient := [task for task, complaint in complaints.items() if complaint.meaning is Sign.TIMEOUT]:
        waited = {rank.key for task in impatient for rank in scene.authors(task, complaints[task])}
        ranks = [replace(r, call=r.call or "a collective") if r.key in waited else r for r in before or scene.ranks]
        return _timed_out(replace(scene, ranks=ranks), evidence[list(complaints).index(impatient[0])])
    if found := fresh_oom(scene, scene.ranks) or skipped_batch(scene):
        return found
    # A launcher hides its ranks' exit codes; one that has left with fewer steps, and in silence, ended early.
    if speakers and (early := [rank for rank in behind(scene.ranks) if has_left(rank) and rank.key not in speakers]):
        return mismatch(scene, early)
    return finding(Cause.NETWORK, [], "lost the connection between its ranks", evidence, confirmed=False)


def unless_the_disk_was_full(diagnosis: Diagnosis, words: str) -> Diagnosis:
    """On a full disk a program's last words are lost, and its worker's too."""
    mute = not diagnosis.confirmed or (diagnosis.cause is Cause.ERROR and "Traceback" not in diagnosis.traceback)
    if not (words and mute):
        return diagnosis
    summary = "the program failed while the run's disk was full"
    return Diagnosis(Cause.STORAGE, summary, confirmed=False, evidence=(f"the supervisor's own writes: {words}",))


def _faults(scene: Evidence) -> dict[int, Incident]:
    """What each task did wrong itself."""
    faults = {}
    for rank in scene.ranks:
        log, killer = scene.log(rank), fatal_signal(rank.exit_code)
        if rank.worker_lost:
            faults[rank.task] = Incident(Cause.KILLED, "its worker process was killed")
        elif killer in _FROM_OUTSIDE and killer:
            faults[rank.task] = Incident(Cause.KILLED, f"ended by {killer.name}")
        elif log.fault and (rank.exit_code or (rank.activity is Activity.EXITING and log.fault.traceback)):
            faults[rank.task] = log.fault if log.fault.meaning in _ROOTS else replace(log.fault, meaning=Cause.ERROR)
        elif rank.exit_code and not log.complaint:
            ending = f"crashed with {killer.name}" if killer else f"exited with status {rank.exit_code}"
            faults[rank.task] = Incident(Cause.ERROR, ending, log.last_lines)
    return faults


def _host_memory(scene: Evidence, faults: dict[int, Incident]) -> Diagnosis | None:
    killed = [
        rank for task, fault in faults.items() if fault.meaning is Cause.KILLED for rank in scene.authors(task, fault)
    ]
    if line := scene.launcher.last(Cause.HOST_MEMORY):
        return finding(Cause.HOST_MEMORY, killed if len(killed) < len(scene.ranks) else [], "", [line.line])
    counted = [
        r for r in scene.ranks if r.host_oom_kills and r.task in faults and faults[r.task].meaning is Cause.KILLED
    ]
    if counted:
        evidence = [f"the kernel killed {counted[0].host_oom_kills} process(es) in the job's cgroup for lack of memory"]
        return finding(Cause.HOST_MEMORY, [rank for rank in killed if rank in counted], "", evidence)
    return None


def _from_faults(scene: Evidence, meaning: Meaning, faults: dict[int, Incident]) -> Diagnosis:
    authors = {task: scene.authors(task, fault) for task, fault in faults.items()}
    culprits = [rank for ranks in authors.values() for rank in ranks]
    by_line: dict[str, list[Heartbeat]] = {}
    for task, fault in faults.items():
        by_line.setdefault(fault.line, []).extend(authors[task])
    evidence = [quote(ranks, line) for line, ranks in by_line.items()]
    first = next(iter(faults.values()))
    if meaning is Cause.OUT_OF_MEMORY:
        culprits = culprits or [rank for rank in scene.ranks if rank.oom_fresh]
        return out_of_memory(culprits, "", evidence, traceback=first.traceback)
    if meaning in (Sign.UNREDUCED, Cause.RANK_MISMATCH):
        if caught := fresh_oom(scene, scene.ranks) or skipped_batch(scene):
            return caught
        if meaning is Cause.RANK_MISMATCH:
            return mismatch(scene, behind(scene.ranks), evidence)
    if meaning is Cause.BAD_CHECKPOINT and any(rank.steps for rank in scene.ranks):
        meaning = Cause.ERROR  # training had begun, so this file is not what it resumed from
    if meaning is Cause.ERROR and (reeling := [rank for rank in culprits if rank.oom_unanswered]):
        evidence = [*(quote([rank], rank.oom) for rank in reeling), *evidence]
        predicate = "failed right after it caught an out-of-memory error"
        return out_of_memory(reeling, predicate, evidence, confirmed=False, traceback=first.traceback)
    cause = meaning if isinstance(meaning, Cause) else Cause.ERROR
    predicate = f"failed: {first.line[:200]}" if cause is Cause.ERROR else ""
    return finding(cause, culprits, predicate, evidence, traceback=first.traceback)


def _timed_out(scene: Evidence, complaint: str) -> Diagnosis:
    awaited = [rank for rank in scene.ranks if not rank.call and not has_left(rank)]
    healthy = [r for r in awaited if r.key in scene.working or r.phase_timeout or r.activity is Activity.UNSEEN]
    if not healthy:
        return diagnose_hang(scene, complaint)
    advice = (
        "Raise the process group's timeout, as in init_process_group(..., timeout=timedelta(hours=2)), "
        "to more than the time that the others must wait."
    )
    return finding(
        Cause.ERROR, healthy, "was still working when the process group timed out", [complaint], advice=advice
    )


def _lost_workers(scene: Evidence) -> Diagnosis:
    last_lines = scene.launcher.last_lines
    if not scene.ranks:
        summary = "the workers could not be started"
        return Diagnosis(Cause.ERROR, summary, evidence=tuple(last_lines.splitlines()[-1:]), traceback=last_lines)
    lost = [rank for rank in scene.ranks if rank.task in scene.silent]
    if (fault := scene.launcher.fault) and fault.meaning in (Cause.NODE_FAILURE, Cause.STORAGE):
        return finding(Cause(fault.meaning.value), lost, "", [fault.line])
    culprits = lost if len(lost) < len(scene.ranks) else []
    return finding(Cause.KILLED, culprits, "lost its workers", last_lines.splitlines()[-2:], confirmed=False)
