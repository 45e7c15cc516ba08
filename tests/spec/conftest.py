import subprocess
from pathlib import Path

import pytest

from clusterrun.errors import BadInput
from clusterrun.spec.plan import load_plan
from clusterrun.spec.sbatch.script import render_local, render_sbatch


class Desk:
    """A folder with a job file and a cluster file, and nothing from the machine's own."""

    def __init__(self, folder):
        self.folder = folder
        self.job_file = folder / "job.yaml"
        self.cluster_file = folder / "cluster.yaml"

    def plan(self, job="", *overrides, cluster="", local=False):
        if isinstance(job, str):
            job = (job if "command" in job else f"command: python train.py\n{job}").encode()
        self.job_file.write_bytes(job)
        self.cluster_file.write_text(cluster)
        return load_plan(self.job_file, overrides, local=local)

    def refusal(self, *args, **kwargs):
        with pytest.raises(BadInput) as caught:
            self.script(*args, **kwargs)
        return str(caught.value).replace(f"{self.folder}/", "")

    def script(self, *args, **kwargs):
        plan = self.plan(*args, **kwargs)
        return render_sbatch(plan, run_id="job-7k2q", run_dir=Path("/runs/job-7k2q"), supervisor=["supervise"])

    def directives(self, *args, **kwargs):
        lines = self.script(*args, **kwargs).split("\n")
        return [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")]

    def run(self, job, supervisor):
        """Runs the job's script in bash, with `supervisor` as bash code in the supervisor's place."""
        run_dir = self.folder / "a run's é"
        run_dir.mkdir()
        script = run_dir / "job.sbatch"
        plan = self.plan(job, local=True)
        script.write_text(render_local(plan, run_dir=run_dir, supervisor=["bash", "-c", supervisor]))
        return subprocess.run(["bash", script], capture_output=True, text=True)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    desk = Desk(tmp_path)
    monkeypatch.setenv("CLUSTERRUN_CLUSTER", str(desk.cluster_file))
    return desk
