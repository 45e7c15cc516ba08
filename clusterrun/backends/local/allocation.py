"""This machine as an allocation. It plays every node of the job, so that the number of ranks stays the same."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from clusterrun.backends.base import Facts, Step
from clusterrun.backends.local.queue import JOB_VARIABLE, job_id_of
from clusterrun.backends.tasks import task_argv
from clusterrun.runs.layout import AttemptDir
from clusterrun.worker import tree


class LocalAllocation:
    def __init__(self, nodes: int, tasks_per_node: int) -> None:
        self.job_id = job_id_of(os.getpid(), os.environ[JOB_VARIABLE])
        self.restarts = 0
        self.nodes = ("localhost",) * nodes
        self._tasks_per_node = tasks_per_node

    def facts(self) -> Facts:
        return Facts()

    def start_workers(self, attempt: AttemptDir) -> Step:
        """Tasks in submitit's local environment, without its controller.

        That would end the job at a timeout of its own, and overwrite CUDA_VISIBLE_DEVICES.
        """
        count, job_id = len(self.nodes) * self._tasks_per_node, str(os.getpid())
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

    def start_on_each_node(self, argv: Sequence[str], env: Mapping[str, str], workdir: str, log: Path) -> Step:
        return _Processes(argv, [env], workdir, log)

    def failed_nodes(self) -> tuple[str, ...]:
        return ()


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
