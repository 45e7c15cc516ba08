"""Send a run's script to SLURM, through submitit."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from clusterrun.backends.errors import Unreachable
from clusterrun.backends.slurm.commands import error_from, require_command
from clusterrun.backends.slurm.sbatch_input import exclusion, sbatch_environment
from clusterrun.runs.layout import RunDir

# submitit takes no environment, and prints a command's standard error. Swapping os.environ and sys.stderr around it
# would disturb other threads, and `env -i` would show secrets to `ps`.
_WITH_ENVIRONMENT = (
    "import json, os, sys; os.dup2(1, 2); os.execvpe(sys.argv[2], sys.argv[2:], json.load(open(sys.argv[1])))"
)
_ACCEPTED = re.compile(r"^Submitted batch job (\d+)", re.MULTILINE)
_PARSABLE = re.compile(r"^(\d+)(?:;\S+)?$", re.MULTILINE)


def sbatch(run: RunDir, env: Mapping[str, str], *, after: str | None, exclude: Sequence[str]) -> str:
    """The new job's id."""
    require_command("srun")  # or submitit refuses to start
    script = run.script.read_text(encoding="utf-8")
    options = [f"--dependency=afterany:{after}"] if after else []
    options += exclusion(script, exclude)
    run.submitit.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=run.submitit, prefix=".environment-") as file:
        json.dump(sbatch_environment(env, script), file)
        file.flush()
        argv = [sys.executable, "-IS", "-c", _WITH_ENVIRONMENT, file.name, require_command("sbatch"), *options]
        try:
            return str(_Executor(run.submitit, script, argv)._submit_command("").job_id)
        except FailedJobError as error:
            if isinstance(error.__cause__, subprocess.CalledProcessError) and error.__cause__.returncode > 0:
                raise error_from(error.__cause__.output or "sbatch failed without a word") from error
            raise Unreachable("sbatch was cut short") from error


def job_id_in(output: str) -> str:
    """A site's plugins may print remarks, or turn on --parsable. submitit takes the first "job 123" anywhere."""
    replies = _ACCEPTED.findall(output) or _PARSABLE.findall(output)
    if not replies:
        raise Unreachable(f"sbatch named no job: {output}")
    return str(replies[-1])


class _Executor(submitit.SlurmExecutor):
    """Submits our script in place of submitit's own, whose tasks would requeue the job behind the supervisor's back."""

    def __init__(self, folder: Path, script: str, argv: Sequence[str]) -> None:
        super().__init__(folder)
        self._script = script
        self._argv = argv

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self._script

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return [*self._argv, str(submission_file_path)]

    @staticmethod
    def _get_job_id_from_submission_command(string: bytes | str) -> str:
        return job_id_in(str(string))
