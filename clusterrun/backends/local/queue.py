"""This machine as a queue: a job is a detached process that runs the job's script."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence

import psutil

from clusterrun.backends.base import QueuedJob
from clusterrun.backends.errors import Unreachable
from clusterrun.records.attempt import Diagnosis
from clusterrun.runs.layout import RunDir
from clusterrun.worker import tree

JOB_VARIABLE = "CLUSTERRUN_LOCAL_JOB"
_started: list[subprocess.Popen[bytes]] = []


class LocalQueue:
    """A job's id is `host:pid:token`. The token, in the process's environment, guards against a reused pid."""

    def submit(
        self, run: RunDir, env: Mapping[str, str], *, after: str | None = None, exclude: Sequence[str] = ()
    ) -> str:
        token = os.urandom(6).hex()
        with run.job_log(None).open("ab") as log:
            process = subprocess.Popen(
                ["bash", str(run.script)],
                env={**env, JOB_VARIABLE: token},
                cwd=run.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # Kept so that a long-lived caller reaps them.
        _started[:] = [*(earlier for earlier in _started if earlier.poll() is None), process]
        return job_id_of(process.pid, token)

    def job(self, job_id: str, run: RunDir) -> QueuedJob | None:
        return QueuedJob(job_id, "RUNNING") if _process(job_id) else None

    def jobs_of(self, run: RunDir) -> list[QueuedJob]:
        paths = (str(run.script), str(run.attempts))  # the last argument of the script, and then of the restarter
        return [QueuedJob(job_id, "RUNNING") for job_id, argument in self._jobs.items() if argument in paths]

    def why_ended(self, job_id: str, run: RunDir, log_offset: int) -> Diagnosis | None:
        return None

    @functools.cached_property
    def _jobs(self) -> dict[str, str]:
        """This user's local jobs, each with the last argument of its process."""
        jobs = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == process.pid and process.uids().real == os.getuid():
                    token = process.environ().get(JOB_VARIABLE)
                    if token and (arguments := process.cmdline()):
                        jobs[job_id_of(process.pid, token)] = arguments[-1]
        return jobs

    def cancel(self, job_id: str) -> None:
        if process := _process(job_id):
            with contextlib.suppress(psutil.Error):
                # While `setup` runs, the script's children are part of the job.
                for member in [process, *tree.descendants(process.pid)]:
                    member.terminate()


def job_id_of(pid: int, token: str) -> str:
    return f"{socket.gethostname()}:{pid}:{token}"


def _process(job_id: str) -> psutil.Process | None:
    host, pid, token = job_id.rsplit(":", 2)
    if host != socket.gethostname():
        raise Unreachable(f"the run is on another machine, {host}")
    try:
        process = psutil.Process(int(pid))
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # The environment reads as empty for an instant during exec.
        env = process.environ()
        return process if env.get(JOB_VARIABLE) == token or (not env and process.uids().real == os.getuid()) else None
    except psutil.Error:
        return None
