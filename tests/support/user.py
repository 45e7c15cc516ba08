"""A user in an empty folder, who has only the command line and the run directory."""

import contextlib
import html
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from typer.testing import CliRunner

from clusterrun import api
from clusterrun.cli.main import app
from clusterrun.runs.journal.status_text import cautions
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.heartbeats import read_heartbeats
from clusterrun.runs.live.progress import read_history
from tests.support.waiting import until

PROGRAMS = Path(__file__).parents[1] / "programs"


def program(name, *arguments):
    return " ".join(["python", str(PROGRAMS / f"{name}.py"), *map(str, arguments)])


class User:
    def __init__(self, folder):
        self.folder = folder
        self.runs = []

    def cli(self, *arguments, expect=0, env=None):
        argv = [Path(sys.executable).with_name("clusterrun"), *map(str, arguments)]
        done = subprocess.run(argv, cwd=self.folder, env=os.environ | (env or {}), capture_output=True, text=True)
        assert expect is None or done.returncode == expect, f"{done.stdout}\n{done.stderr}"
        return done

    def job_file(self, **job):
        path = self.folder / "job.yaml"
        path.write_text(yaml.safe_dump(job))
        return path

    def submit(self, *arguments, local=False, **job):
        printed = self._submit(self.job_file(**job), *arguments, "--json", *["--local"] * local)
        self.runs.append(Run(self, Path(json.loads(printed)["run_dir"])))
        return self.runs[-1]

    def _submit(self, *arguments):
        """In this process, as an interpreter's start is most of the cost. `cli` has the command as a process."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            done = CliRunner().invoke(app, ["submit", *map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    def clean_up(self):
        for run in self.runs:
            for process in run.processes():
                process.kill()


class Run:
    def __init__(self, user, path):
        self.user, self.path, self.dir = user, path, RunDir(path)

    def journal(self):
        """Without asking SLURM."""
        return Journal(self.dir).status()

    def status(self):
        return json.loads(self._printed("status", "--json"))

    def finish(self, state):
        """Wait for the end, check that it is `state` and that nothing is left, and return the status."""
        done = self._look("wait", "--json")
        status = json.loads(done.stdout)
        assert status["state"] == state, self.explain()
        assert done.exit_code == (state != "completed")
        until(lambda: not self.processes(), 30)
        assert not list(Path("/dev/shm").glob(f"clusterrun-{self.dir.key}-*"))
        return status

    def explain(self):
        return self._printed("explain")

    def shows(self, text, view):
        """Whether `status`, `explain` or `report` has these words, however it wraps its lines."""
        if view == "report":
            self._printed("report", "--output", self.path / "report.html")
            printed = html.unescape((self.path / "report.html").read_text())
        else:
            printed = self._printed(view)
        return "".join(text.split()) in "".join(printed.split())

    def cautions(self):
        return cautions(api.status(self.path))

    def _printed(self, command, *options):
        done = self._look(command, *options)
        assert done.exit_code == 0, done.output
        return done.stdout

    def _look(self, command, *options):
        """In this process, as every test looks several times and an interpreter's start is most of the cost."""
        return CliRunner().invoke(app, [command, str(self.path), *map(str, options)], catch_exceptions=False)

    def log(self, attempt=1, rank=0):
        path = self.dir.attempt(attempt).log(rank)
        return path.read_text(errors="replace") if path.exists() else ""

    def ranks(self, attempt=1):
        files = sorted(self.dir.attempt(attempt).heartbeats.glob("node-*.json"))
        return [rank for path in files for rank in read_heartbeats(path)]

    def history(self, attempt=1):
        return read_history(self.dir.attempt(attempt))

    def await_steps(self, steps=1, attempt=1):
        until(lambda: max((rank.steps for rank in self.ranks(attempt)), default=0) >= steps or self._over())

    def _over(self):
        assert not self.journal().state.final, self.explain()

    def processes(self):
        """The supervisor, the workers, the program and all that they started."""
        found = []
        for process in psutil.process_iter():
            try:
                ours = process.environ().get("CLUSTERRUN_RUN_DIR") == str(self.path) or process.cwd() == str(self.path)
                if ours and process.status() != psutil.STATUS_ZOMBIE and "slurmstepd" not in process.name():
                    found.append(process)
            except psutil.Error:  # it has just ended, or is another user's
                continue
        return found

    def supervisor(self):
        """The oldest: a child of the supervisor looks like it, until it has started its own program."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "clusterrun.watchdog" in process.cmdline():
                    found.append(process)
        return min(found, key=psutil.Process.create_time)


def story(status):
    """Each attempt's cause, culprits and action."""
    return [(a["cause"], a["culprit_ranks"], a["action"]) for a in status["attempts"]]


DONE = (None, [], None)
