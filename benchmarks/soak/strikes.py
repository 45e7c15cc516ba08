"""The faults that come from outside the program: from another process, or from SLURM."""

from __future__ import annotations

import time
from pathlib import Path

import psutil

from benchmarks.cluster import Cluster
from benchmarks.soak.faults import TIME_LIMIT_SECONDS
from benchmarks.soak.plan import Incident
from benchmarks.workspace import processes_in, until
from clusterrun.records.attempt import Attempt
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.progress import read_progress

_PATIENCE_SECONDS = 240
# A job is stopped a quarter of its limit ahead. The program's slow steps begin a little before that.
_SECONDS_LEFT_AT_RELEASE = TIME_LIMIT_SECONDS / 4 + 2


def strike(fault: Incident, rank_pid: int, run: RunDir, attempt: Attempt, cluster: Cluster | None) -> None:
    """The rank is waiting for the soak. It is let go, and the fault comes while it makes its next steps."""
    folder = run.path.parent
    if fault.kind == "time limit":
        until(lambda: _is_near_its_limit(run, attempt), TIME_LIMIT_SECONDS)
    (folder / f"go-{rank_pid}").touch()
    time.sleep(fault.share)
    match fault.kind:
        case "SIGTERM":
            psutil.Process(rank_pid).terminate()
        case "killed worker":
            next(each for each in psutil.Process(rank_pid).parents() if "clusterrun.worker" in each.cmdline()).kill()
        case "killed supervisor":
            (supervisor,) = supervisors_in(folder)
            supervisor.kill()
        case "preemption":
            _preempt(cluster, attempt)
        case "requeue":
            cluster.run("scontrol", "requeue", attempt.slurm_job_id)
        case "lost node":
            _lose(cluster, attempt.nodes[fault.ranks[0]])


def supervisors_in(folder: Path) -> list[psutil.Process]:
    found = []
    for process in processes_in(folder):
        try:
            if "clusterrun.watchdog" in process.cmdline() and "-m" in process.cmdline():
                found.append(process)
        except psutil.Error:
            continue
    # A child looks like its parent until it has started its own program.
    pids = {process.pid for process in found}
    return [process for process in found if process.is_running() and process.ppid() not in pids]


def _is_near_its_limit(run: RunDir, attempt: Attempt) -> bool:
    progress = read_progress(run.attempt(attempt.number))
    left = progress and progress.allocation_seconds_left
    return left is not None and left <= _SECONDS_LEFT_AT_RELEASE


def _preempt(cluster: Cluster, attempt: Attempt) -> None:
    nodes = f"--nodelist={','.join(attempt.nodes)}"
    urgent = cluster.run("sbatch", "--parsable", "-p", "high", nodes, "--exclusive", "-o/dev/null", "--wrap=true")
    if not until(lambda: cluster.job(urgent, "State") == "COMPLETED", _PATIENCE_SECONDS):
        raise RuntimeError("the job that should preempt it never ran")


def _lose(cluster: Cluster, node: str) -> None:
    """SLURM can no longer reach the node, and gives it up. The job's processes there run on."""
    cluster.stop(f"slurmd{node[-1]}")
    cluster.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")
