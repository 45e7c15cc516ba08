"""This machine as an allocation. It plays every node of the job, so that the number of ranks stays the same."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from clusterrun.backends.base import AllocationState, Tasks
from clusterrun.backends.errors import Refused
from clusterrun.backends.local.queue import JOB_VARIABLE, job_id_of
from clusterrun.backends.orphans import Orphans
from clusterrun.backends.tasks import task_argv
from clusterrun.records.attempt import Diagnosis
from clusterrun.runs.layout import AttemptDir, RunDir
from clusterrun.worker import tree


class LocalAllocation:
    kills_after_sigterm = False

    def __init__(self, run: RunDir, nodes: int, tasks_per_node: int) -> None:
        self.job_id = job_id_of(os.getppid(), os.environ[JOB_VARIABLE])  # the job's process is the restarter
        self.log = run.job_log(None)
        self.restarts = 0
        self.nodes = ("localhost",) * nodes
        self._tasks_per_node = tasks_per_node

    def state(self) -> AllocationState:
        return AllocationState()

    def why_ended(self, log_offset: int) -> Diagnosis | None:
        return None

    def master_address(self, pattern: str) -> str:
        return "127.0.0.1"

    def start_workers(self, attempt: AttemptDir) -> Tasks:
        """Tasks in submitit's local environment, without its controller.

        That would end the job at a timeout of its own, and overwrite CUDA_VISIBLE_DEVICES.
        """
        count = len(self.nodes) * self._tasks_per_node
        job_id = str(os.getpid())
        envs = (
            {
                **os.environ,
                "SUBMITIT_EXECUTOR": "local",
                "SUBMITIT_LOCAL_JOB_ID": job_id,
                "SUBMITIT_LOCAL_NTASKS": str(count),
                "SUBMITIT_LOCAL_JOB_NUM_NODES": str(len(self.nodes)),
                "SUBMITIT_LOCAL_NODEID": str(task // self._tasks_per_node),
                "SUBMITIT_LOCAL_LOCALID": str(task % self._tasks_per_node),
                "SUBMITIT_LOCAL_GLOBALID": str(task),
            }
            for task in range(count)
        )
        return _Processes(task_argv(attempt, job_id), envs, None, attempt.workers_log)

    def start_on_each_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Tasks:
        return _Processes(argv, [env], workdir, log)

    def start_on_first_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Tasks:
        return _Processes(argv, [env], workdir, log)

    def left_running(self, log: Path) -> Tasks:
        return Orphans(log, lambda process: tree.kill([*tree.descendants(process.pid), process]))

    def failed_nodes(self) -> tuple[str, ...]:
        return ()

    def requeue(self) -> None:
        raise Refused("this machine has no queue")

    def exclude(self, nodes: Sequence[str], env: Mapping[str, str]) -> None:
        raise Refused("this machine is the only node")

    def cancel(self) -> None:
        """No record is kept of a local job, but for the journal."""


class _Processes:
    def __init__(self, argv: Sequence[str], envs: Iterable[Mapping[str, str]], workdir: str | None, log: Path) -> None:
        with log.open("ab") as output:
            self._processes = [
                subprocess.Popen(argv, env=env, cwd=workdir, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
                for env in envs
            ]

    def poll(self) -> int | None:
        statuses = [process.poll() for process in self._processes]
        return None if None in statuses else next(filter(None, statuses), 0)

    def kill(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                tree.kill(tree.descendants(process.pid))
                process.kill()
