"""A real, throw-away SLURM cluster of three nodes on this machine."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("minislurm")
HOW_TO_GET_IT = "needs SLURM: sudo apt-get install --no-install-recommends slurm-wlm munge"


def has_slurm():
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    return all(shutil.which(name, path=path) for name in ("sbatch", "slurmctld", "slurmd", "munged"))


def require_slurm():
    if not has_slurm():
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(HOW_TO_GET_IT)


class Cluster:
    nodes = ("127.0.0.11", "127.0.0.12", "127.0.0.13")

    def __init__(self, **knobs):
        """`knobs` are minislurm's, without their prefix: EXTRA="JobRequeue=0"."""
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # socket paths must be short
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        self._knobs = {f"MINISLURM_{name}": value for name, value in knobs.items()}

    def up(self):
        self._minislurm("up")

    def down(self):
        self._minislurm("down")
        shutil.rmtree(self.folder)

    def stop(self, daemon):
        self._minislurm("stop", daemon)

    def start(self, daemon):
        self._minislurm("start", daemon)

    def run(self, *argv):
        done = subprocess.run(argv, env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0, f"{argv}: {done.stderr}"
        return done.stdout.strip()

    def queue(self):
        return self.run("squeue", "-h", "-o", "%i").split()

    def job(self, job_id, field):
        return self.run("squeue", "-h", "-t", "all", "-j", str(job_id), "-O", f"{field}:200")

    def all_jobs(self):
        return sorted(self.run("squeue", "-h", "-t", "all", "-o", "%i").split(), key=int)

    def _minislurm(self, command, *arguments):
        argv = ["bash", SCRIPT, command, self.folder, *arguments]
        done = subprocess.run(argv, env=os.environ | self._knobs, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
