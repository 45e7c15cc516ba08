"""SLURM as seen from inside a job."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from clusterrun.backends.base import AllocationState, Tasks
from clusterrun.backends.errors import Refused, Unreachable
from clusterrun.backends.orphans import Orphans
from clusterrun.backends.slurm.clusters import directed_to, enclosing_cluster, is_remote
from clusterrun.backends.slurm.commands import error_from, run_slurm, sigterm_held_back
from clusterrun.backends.slurm.inventory import try_script
from clusterrun.backends.slurm.master_address import master_address
from clusterrun.backends.slurm.own_job import id_of_job
from clusterrun.backends.slurm.step_gpus import INHERITED, StepGpus
from clusterrun.backends.slurm.task_layout import cpus_on_nodes, without_task_layout
from clusterrun.backends.tasks import task_argv
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.runs.layout import AttemptDir, RunDir
from clusterrun.runs.logs import logged_ending
from clusterrun.spec.rules import PARTITION_VARIABLE

_FIELDS = ("State", "TimeLeft", "TimeLimit", "PreemptTime", "RestartCnt", "Reason")
_RUNNING_STATES = ("RUNNING", "SUSPENDED", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED")
# By a job's state or its reason. While a job's processes are being ended its state is COMPLETING, whatever ended it.
_ENDINGS = {
    **dict.fromkeys(("TIMEOUT", "TimeLimit", "DEADLINE", "DeadLine"), Cause.TIME_LIMIT),
    **dict.fromkeys(("NODE_FAIL", "NodeDown"), Cause.NODE_FAILURE),
    **dict.fromkeys(("OUT_OF_MEMORY", "OutOfMemory"), Cause.HOST_MEMORY),
}
_NEVER_STARTED = re.compile(r"Unable to (create step|confirm allocation|allocate resources)")
_BUSY = re.compile(
    r"nodes are busy|Immediate execution impossible|(temporarily|presently) disabled|ports are in use"
    r"|Switch resources|Prolog",
    re.IGNORECASE,
)
_BUSY_PATIENCE_SECONDS = 600
_FOR_EVERY_STEP = (
    "--export=ALL",  # or it follows the job's --export, and hides the setup from the command
    # Whatever the site's defaults: when one task ends, the others may have a checkpoint to save.
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--immediate=5",  # an srun that waits through an outage goes on waiting for minutes after it
)
# A user's own script may have `--signal`, which goes to every step and would end these. The workers have handlers.
_DEAF_TO_WARNINGS = ("/bin/sh", "-c", 'trap "" USR1 USR2; exec "$@"', "sh")


class SlurmAllocation:
    kills_after_sigterm = True

    def __init__(
        self,
        run: RunDir,
        tasks_per_node: int,
        srun_args: Sequence[str],
        gpus_of_ranks: StepGpus = INHERITED,
        gpus_of_a_node: StepGpus = INHERITED,
    ) -> None:
        self._run_dir = run
        self.job_id = id_of_job(os.environ)
        self.log = run.job_log(self.job_id)
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        # A job that was sent from another cluster may have inherited that cluster's SLURM_CONF.
        self._remote = cluster if is_remote(cluster := enclosing_cluster()) else None
        self._node_list = os.environ["SLURM_JOB_NODELIST"]
        self.nodes = tuple(run_slurm("scontrol", "show", "hostnames", self._node_list, env=directed_to(None)).split())
        self._tasks_per_node = tasks_per_node
        self._srun_args = srun_args
        self._gpus_of_ranks = gpus_of_ranks
        self._gpus_of_a_node = gpus_of_a_node

    def state(self) -> AllocationState:
        return parse_state(self._describe("-O", ",".join(f"{name}:|" for name in _FIELDS)), self.restarts)

    def why_ended(self, log_offset: int) -> Diagnosis | None:
        return logged_ending(self.log, log_offset)

    def master_address(self, pattern: str) -> str:
        return master_address(pattern, self.nodes)

    def start_workers(self, attempt: AttemptDir) -> Tasks:
        gpus = self._gpus_of_ranks
        srun = [*self._srun(self._tasks_per_node), *gpus.options(os.environ), *self._srun_args]
        env = gpus.environment(directed_to(self._remote)) | {"SUBMITIT_EXECUTOR": "slurm"}
        return _Srun([*srun, *task_argv(attempt, self.job_id)], env, None, attempt.workers_log)

    def start_on_each_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Tasks:
        gpus = self._gpus_of_a_node
        srun = [*self._srun(1), *gpus.options(os.environ), "--label"]
        env = gpus.environment(env) | {PARTITION_VARIABLE: os.environ.get("SLURM_JOB_PARTITION", "")}
        return _Srun([*srun, *_DEAF_TO_WARNINGS, *argv], directed_to(self._remote, env), workdir, log)

    def start_on_first_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Tasks:
        cpus = cpus_on_nodes(os.environ)[0]
        layout = ["--nodes=1", f"--nodelist={self.nodes[0]}", "--ntasks=1", "--ntasks-per-node=1"]
        gpus = self._gpus_of_a_node
        srun = ["srun", *layout, f"--cpus-per-task={cpus}", *gpus.options(os.environ), *_FOR_EVERY_STEP]
        # With this, an `srun` among the user's lines doesn't wait for ever for the CPUs that this step holds.
        overlapping = without_task_layout(gpus.environment(env)) | {"SLURM_OVERLAP": "1"}
        return _Srun([*srun, *_DEAF_TO_WARNINGS, *argv], directed_to(self._remote, overlapping), workdir, log)

    def left_running(self, log: Path) -> Tasks:
        return Orphans(log, psutil.Process.terminate)  # srun passes that on as SIGKILL

    def requeue(self) -> None:
        self._run("scontrol", "requeue", self.job_id)

    def exclude(self, nodes: Sequence[str], env: Mapping[str, str]) -> None:
        script = self._run_dir.script.read_text(encoding="utf-8")
        try_script(script, env, nodes)  # `scontrol` would accept a list that leaves too few
        already = self._describe("-o", "%x").split()  # `-O ExcNodes` needs 24.05
        self._run("scontrol", "update", f"JobId={self.job_id}", f"ExcNodeList={','.join([*already, *nodes])}")

    def cancel(self) -> None:
        self._run("scancel", self.job_id)

    def failed_nodes(self) -> tuple[str, ...]:
        listing = self._run("sinfo", "-h", "-a", "-N", "-n", self._node_list, "-o", "%N %T", timeout=2)
        rows = re.findall(r"^(\S+) (?:down|fail|\S*\*)", listing, re.MULTILINE)  # `*` marks a node that is silent
        return tuple(dict.fromkeys(rows))

    def _describe(self, *layout: str) -> str:
        return self._run("squeue", "-h", "-t", "all", "-j", self.job_id, *layout)

    def _run(self, *argv: str, timeout: float = 60) -> str:
        with sigterm_held_back():
            return run_slurm(*argv, env=directed_to(self._remote), timeout=timeout)

    def _srun(self, tasks_per_node: int) -> list[str]:
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        return [
            "srun",
            f"--nodes={len(self.nodes)}",
            f"--ntasks={len(self.nodes) * tasks_per_node}",
            f"--ntasks-per-node={tasks_per_node}",
            *([f"--cpus-per-task={cpus}"] if cpus else []),  # 22.05 and 23.02 don't pass it on from sbatch
            # MASTER_ADDR and the blame of a node rely on tasks in the order of `nodes`. From 26.05, `block` follows
            # the network's topology instead.
            f"--distribution=plane={tasks_per_node}",
            *_FOR_EVERY_STEP,
        ]


def parse_state(listing: str, restarts: int) -> AllocationState:
    """From squeue's `_FIELDS`. `restarts` is the count with which this allocation began."""
    cells = [cell.strip() for cell in listing.strip().rpartition("\n")[2].split("|")]
    if len(cells) < len(_FIELDS):
        raise Refused("squeue does not list this job")
    state, left, limit, preempt_time, restarts_now, reason = cells[: len(_FIELDS)]
    running = state in _RUNNING_STATES
    requeued = int(restarts_now) > restarts
    if state == "CANCELLED":
        ending = Cause.CANCELLED
    elif preempt_time[:1].isdigit():
        ending = Cause.PREEMPTED
    elif requeued:
        ending = Cause.REQUEUED
    elif running:
        ending = None
    else:  # of all that ends a job, only `scancel` leaves no mark
        ending = _ENDINGS.get(state) or _ENDINGS.get(reason) or Cause.CANCELLED
    limit_seconds = _seconds(limit)
    # INVALID stands both for less than no time and for more than a year.
    seconds_left = 0.0 if left == "INVALID" and limit_seconds else _seconds(left)
    return AllocationState(running, seconds_left, limit_seconds, ending, requeued)


class _Srun:
    """A step that is asked for again while the controller is away, or the last step has not yet let go."""

    def __init__(self, argv: list[str], env: Mapping[str, str], workdir: str | None, log: Path) -> None:
        self._argv = argv
        self._env = env
        self._workdir = workdir
        self._log = log
        self._give_up_at = time.monotonic() + _BUSY_PATIENCE_SECONDS
        self._retries = 0
        self._killed = False
        self._start()

    def _start(self) -> None:
        self._retry_at: float | None = None
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self._argv, env=self._env, cwd=self._workdir, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def poll(self) -> int | None:
        status = self._process.poll()
        if not status or self._killed:
            return status
        if self._retry_at is None:
            if not self._worth_retrying():
                return status
            self._retry_at = time.monotonic() + min(2**self._retries, 30)
            self._retries += 1
        elif time.monotonic() >= self._retry_at:
            self._start()
        return None

    def kill(self) -> None:
        self._killed = True
        self._process.terminate()  # srun passes this on as SIGKILL

    def _worth_retrying(self) -> bool:
        with self._log.open(errors="replace") as log:
            words = log.read(4096)
        if not _NEVER_STARTED.search(words):
            return False
        if not self._retries or isinstance(error_from(words), Unreachable):
            return True  # one refusal decides nothing, and no answer never does
        return bool(_BUSY.search(words)) and time.monotonic() < self._give_up_at


def _seconds(text: str) -> float | None:
    """From squeue's [days-][hours:]minutes:seconds."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not found:
        return None
    return float(sum(int(part or 0) * size for part, size in zip(found.groups(), (86400, 3600, 60, 1), strict=True)))
