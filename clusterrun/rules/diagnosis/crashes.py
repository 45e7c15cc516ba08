"""Why a program died, and on which rank.

The first rank to exit is often only a victim: it lost its connection to the one that really failed. So
`diagnose_crash` looks for ranks with a fault of their own, and takes the fault that comes first in the table of causes.
Where none turns up, `victims.py` makes what it can of the victims' complaints.
"""

from __future__ import annotations

import re
import signal
from dataclasses import replace

from clusterrun.probe.stacks.activity import Activity
from clusterrun.probe.stacks.frames import parse_stack, programs_frames, programs_line
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import FAULTS, Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.words import Wording
from clusterrun.rules.diagnosis.blame import (
    as_passing,
    blame,
    broken_gpu,
    cause_of,
    fresh_oom,
    out_of_memory,
    quote,
    skipped_batch,
)
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.log_text import Incident, LogDigest
from clusterrun.rules.diagnosis.mismatches import mismatch
from clusterrun.rules.diagnosis.signatures import SLURMS_OOM, Meaning, Sign
from clusterrun.rules.diagnosis.tracebacks import frames_of
from clusterrun.rules.ranks import behind, fatal_signal, quit_on_sigterm

_NO_GPU = Wording("found no GPU on its node", "found no GPU on their nodes")
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
# DDP's complaint about unreduced gradients is no cause of its own. It yields to any other error, but not to a mismatch.
_BY_PRIORITY: list[Meaning] = list(FAULTS)
_BY_PRIORITY.insert(FAULTS.index(Cause.ERROR) + 1, Sign.UNREDUCED)
_BY_PRIORITY.insert(_BY_PRIORITY.index(Cause.STORAGE) + 1, Sign.PASSING_STORAGE)
_BY_PRIORITY.insert(_BY_PRIORITY.index(Cause.HARDWARE) + 1, Sign.NO_GPU)
_NEVER_SURVIVED = (Cause.HARDWARE, Sign.TIMEOUT, Sign.VICTIM)
_FAILED_LAUNCH = re.compile(r"Task launch for \S+ failed on node ([^\s:]+)")
_SLURMS_OOM = re.compile(SLURMS_OOM)


def diagnose_crash(evidence: Evidence) -> Diagnosis | None:
    """None while only victims have spoken: the culprit may still be on its way out."""
    faults = _own_faults(evidence)
    if found := _failed_launch(evidence) or _host_memory(evidence, faults) or broken_gpu(evidence):
        return found
    if found := _crash_at_exit(evidence):
        return found
    for meaning in _BY_PRIORITY:
        if alike := {task: fault for task, fault in faults.items() if fault.meaning is meaning}:
            return _from_faults(evidence, meaning, alike)
    finished = [rank for rank in evidence.ranks if rank.exit_code == 0]
    if finished and any(rank.exit_code for rank in evidence.ranks):
        return skipped_batch(evidence) or mismatch(evidence, finished, [quote(finished, "exited with status 0")])
    return None


def unless_the_disk_was_full(diagnosis: Diagnosis, disk_error: str) -> Diagnosis:
    """Blames a full disk for a crash that left no clear account, since neither program nor worker could write one."""
    unexplained = not diagnosis.confirmed or (diagnosis.cause is Cause.ERROR and "Traceback" not in diagnosis.traceback)
    if not (disk_error and unexplained):
        return diagnosis
    summary = "the program failed while the run's disk was full"
    return Diagnosis(Cause.STORAGE, summary, confirmed=False, evidence=(f"the supervisor's own writes: {disk_error}",))


def _own_faults(evidence: Evidence) -> dict[int, Incident]:
    """What went wrong in each task itself, as opposed to on a peer."""
    faults = {}
    for rank in evidence.ranks:
        log = evidence.log(rank)
        killer = fatal_signal(rank.exit_code)
        if rank.worker_lost:
            faults[rank.task] = Incident(Cause.KILLED, "its worker process was killed")
        elif killer and killer in _FROM_OUTSIDE:
            faults[rank.task] = Incident(Cause.KILLED, f"ended by {killer.name}")
        elif rank.exit_code and _exited_for_its_own_reason(rank, log):
            faults[rank.task] = Incident(Cause.ERROR, _how_it_ended(rank), log.last_lines, rank.rank)
        elif log.fault and (rank.exit_code or (rank.activity is Activity.EXITING and log.fault.traceback)):
            # SLURM's words in a program's own log are about some other job.
            is_a_fault = log.fault.meaning in _BY_PRIORITY
            faults[rank.task] = log.fault if is_a_fault else replace(log.fault, meaning=Cause.ERROR)
        elif quit_on_sigterm(rank) and (rank.exit_code == 0 or evidence.authors(rank.task, None) == [rank]):
            # Not any rank of a launcher that has failed: the launcher itself sends SIGTERM to those that are left.
            faults[rank.task] = Incident(Cause.KILLED, f"got SIGTERM, and exited with status {rank.exit_code}")
        elif rank.exit_code and not log.complaint:
            faults.setdefault(rank.task, Incident(Cause.ERROR, _how_it_ended(rank), log.last_lines))
    return faults


def _exited_for_its_own_reason(rank: Heartbeat, log: LogDigest) -> bool:
    """Whether the rank called `exit`, and not over an error in its log. One that it went on from, it survived."""
    if not rank.exit_stack or fatal_signal(rank.exit_code) or not programs_frames(parse_stack(rank.exit_stack)):
        return False
    telling = [each for each in log.incidents if each.meaning not in (Sign.RELAYED, Sign.CAUGHT_OOM)]
    if telling and rank.exited_in_a_handler:
        return False
    return not any(each.traceback or each.meaning in _NEVER_SURVIVED or each.line in log.last_words for each in telling)


def _how_it_ended(rank: Heartbeat) -> str:
    killer = fatal_signal(rank.exit_code)
    ending = f"crashed with {killer.name}" if killer else f"exited with status {rank.exit_code}"
    if rank.exit_message and not killer:
        ending = f'exited with "{rank.exit_message[:120]}"'
    line = programs_line(parse_stack(rank.exit_stack))
    return f"{ending}, at {line}" if line else ending


def _failed_launch(evidence: Evidence) -> Diagnosis | None:
    """SLURM could not start the workers on a node."""
    found = [
        (each.line, named[1]) for each in evidence.launcher.incidents if (named := _FAILED_LAUNCH.search(each.line))
    ]
    if not found:
        return None
    nodes = tuple(dict.fromkeys(node for _, node in found))
    summary = f"SLURM could not start the workers on {', '.join(nodes[:4])}"
    return Diagnosis(Cause.NODE_FAILURE, summary, culprit_nodes=nodes, evidence=tuple(line for line, _ in found[:4]))


def _crash_at_exit(evidence: Evidence) -> Diagnosis | None:
    """Every rank has run to its end, and some then died while Python and its libraries were being taken down."""
    crashed = [rank for rank in evidence.ranks if fatal_signal(rank.exit_code) not in (None, *_FROM_OUTSIDE)]
    if not crashed or not all(rank.ran_to_its_end for rank in evidence.ranks):
        return None
    if any(_may_have_given_up(rank, evidence.log(rank)) for rank in evidence.ranks):
        return None
    killer = fatal_signal(crashed[0].exit_code)
    assert killer
    found = blame(
        Cause.ERROR,
        crashed,
        wording=Wording(f"crashed with {killer.name} at exit, after the program had run to its end"),
        traceback=evidence.log(crashed[0]).last_lines,
        advice="Its results are probably whole: check them before you run it again. Such a crash often comes from a "
        "process group that was not destroyed, or from a thread that still runs.",
    )
    return replace(found, stop_reason="the program had done its work, and crashed only while it exited")


def _may_have_given_up(rank: Heartbeat, log: LogDigest) -> bool:
    """To the probe, a `raise SystemExit(1)` looks like the program's end."""
    has_failed = rank.oom_fresh or (log.fault is not None and bool(log.fault.traceback))
    return has_failed or rank.position < rank.total_position


def _host_memory(evidence: Evidence, faults: dict[int, Incident]) -> Diagnosis | None:
    """Kills that SLURM or the cgroup's count puts down to a lack of memory."""
    kills = {task: fault for task, fault in faults.items() if fault.meaning is Cause.KILLED}
    killed = [rank for task, fault in kills.items() for rank in evidence.authors(task, fault)]
    in_the_ranks_logs = (
        each for log in evidence.logs.values() for each in log.incidents if each.meaning is Cause.HOST_MEMORY
    )
    by_slurm = next((each for each in in_the_ranks_logs if _SLURMS_OOM.search(each.line)), None)
    if incident := evidence.launcher.last(Cause.HOST_MEMORY) or by_slurm:
        return blame(Cause.HOST_MEMORY, killed if len(killed) < len(evidence.ranks) else [], [incident.line])
    if counted := [rank for rank in evidence.ranks if rank.host_oom_kills and rank.task in kills]:
        line = f"the kernel killed {counted[0].host_oom_kills} process(es) in the job's cgroup for lack of memory"
        return blame(Cause.HOST_MEMORY, [rank for rank in killed if rank in counted], [line])
    return None


def _from_faults(evidence: Evidence, meaning: Meaning, faults: dict[int, Incident]) -> Diagnosis:
    authors = {task: evidence.authors(task, fault) for task, fault in faults.items()}
    culprits = [rank for ranks in authors.values() for rank in ranks]
    by_line: dict[str, list[Heartbeat]] = {}
    for task, fault in faults.items():
        by_line.setdefault(fault.line, []).extend(authors[task])
    lines = [quote(ranks, line) for line, ranks in by_line.items()]
    first = next(iter(faults.values()))

    if meaning is Cause.OUT_OF_MEMORY:
        culprits = culprits or [rank for rank in evidence.ranks if rank.oom_fresh]
        return out_of_memory(culprits, lines, traceback=first.traceback)
    if meaning in (Sign.UNREDUCED, Cause.RANK_MISMATCH):
        if caught := fresh_oom(evidence, evidence.ranks) or skipped_batch(evidence):
            return caught
        if meaning is Cause.RANK_MISMATCH:
            return mismatch(evidence, behind(evidence.ranks), lines)
    if meaning is Cause.BAD_CHECKPOINT and (any(rank.steps for rank in evidence.ranks) or _in_a_loader(first)):
        meaning = Cause.ERROR  # this file is not what it resumed from
    if meaning is Cause.ERROR and (ranks_with_oom := [rank for rank in culprits if rank.oom_unanswered]):
        lines = [*(quote([rank], rank.oom) for rank in ranks_with_oom), *lines]
        wording = Wording(
            "failed right after it caught an out-of-memory error",
            "failed right after they caught an out-of-memory error",
        )
        return out_of_memory(ranks_with_oom, lines, wording=wording, confirmed=False, traceback=first.traceback)
    cause = cause_of(meaning, evidence)
    if cause is not Cause.ERROR:
        found = blame(
            cause, culprits, lines, wording=_NO_GPU if meaning is Sign.NO_GPU else None, traceback=first.traceback
        )
        return as_passing(found) if meaning is Sign.PASSING_STORAGE else found
    advice = "The job asks for no GPU. Set resources.gpus_per_node." if meaning is Sign.NO_GPU else ""
    wording = Wording(f"failed: {first.line[:200]}")
    found = blame(Cause.ERROR, culprits, lines, wording=wording, traceback=first.traceback, advice=advice)
    has_no_traceback = culprits and not frames_of(first.traceback)
    return replace(found, stack=culprits[0].exit_stack) if has_no_traceback else found


def _in_a_loader(fault: Incident) -> bool:
    return "/torch/utils/data/" in fault.traceback
