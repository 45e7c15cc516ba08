"""SLURM as seen from a login node."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence

from clusterrun.backends.base import QueuedJob
from clusterrun.backends.errors import SchedulerError, Unreachable
from clusterrun.backends.slurm.clusters import directed_to, enclosing_cluster, is_remote
from clusterrun.backends.slurm.commands import run_slurm
from clusterrun.records.attempt import Diagnosis
from clusterrun.runs.layout import RunDir
from clusterrun.runs.logs import logged_ending

_FORMAT = "%i\t%T\t%Z\t%r"  # a run's directory holds no tab


def slurm_is_installed() -> bool:
    return shutil.which("sbatch") is not None


class SlurmQueue:
    """Asks the cluster's controller once, however many runs are looked up. Make a new one to ask again."""

    def __init__(self, cluster: str | None = None) -> None:
        self._cluster = cluster or enclosing_cluster()
        self._jobs: dict[str, QueuedJob] | SchedulerError | None = None

    def submit(
        self, run: RunDir, env: Mapping[str, str], *, after: str | None = None, exclude: Sequence[str] = ()
    ) -> str:
        from clusterrun.backends.slurm.sbatch import sbatch  # submitit is slow to import

        return sbatch(run, env, after=after, exclude=exclude)

    def job(self, job_id: str, run: RunDir) -> QueuedJob | None:
        job = self._all().get(job_id)
        return job if job and _belongs(job, run) else None  # SLURM reuses ids in the end

    def jobs_of(self, run: RunDir) -> list[QueuedJob]:
        return [job for job in self._all().values() if _belongs(job, run)]

    def cancel(self, job_id: str) -> None:
        self._run("scancel", job_id)

    def why_ended(self, job_id: str, run: RunDir, log_offset: int) -> Diagnosis | None:
        return logged_ending(run.job_log(job_id), log_offset)

    def _all(self) -> dict[str, QueuedJob]:
        if self._jobs is None:
            try:
                # Not `-j`: that fails alike for a purged job and for an outage.
                mine = "--all", "--array", f"--user={os.getuid()}", "-t", "all"
                listing = self._run("squeue", "-h", *mine, "-o", _FORMAT)
                rows = [line.split("\t", 3) for line in listing.splitlines()]
                self._jobs = {row[0]: QueuedJob(*row) for row in rows if len(row) == 4}
            except SchedulerError as error:
                self._jobs = error
        if isinstance(self._jobs, SchedulerError):
            raise self._jobs
        return self._jobs

    def _run(self, *argv: str) -> str:
        remote = self._cluster if is_remote(self._cluster) else None
        try:
            return run_slurm(*argv, env=directed_to(remote))
        except SchedulerError as error:
            if remote:  # clusters may share a home directory, and nothing else
                raise Unreachable(f"the run is on another cluster, {remote}, which gives no answer here") from error
            raise


def _belongs(job: QueuedJob, run: RunDir) -> bool:
    return job.workdir == str(run.path)
