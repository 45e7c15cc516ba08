"""Workers as submitit tasks."""

from __future__ import annotations

from submitit.core.utils import DelayedSubmission, JobPaths

from clusterrun.interpreter import own_python
from clusterrun.runs.layout import AttemptDir
from clusterrun.worker.task import run_task


def task_argv(attempt: AttemptDir, job_id: str) -> list[str]:
    """Leave the task where submitit's entry point looks for it, and return the command that runs it."""
    DelayedSubmission(run_task, str(attempt.path)).dump(JobPaths(attempt.submitit, job_id).submitted_pickle)
    return [*own_python(), "-u", "-m", "clusterrun.worker", str(attempt.submitit)]
