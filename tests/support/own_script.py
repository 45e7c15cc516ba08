"""A user with an sbatch script of their own."""

from clusterrun.runs.layout import RunDir
from tests.support.user import Run
from tests.support.waiting import until


class Script:
    def __init__(self, slurm, user, text):
        self.slurm = slurm
        self.user = user
        self.path = user.folder / "own.sbatch"
        self.path.write_text(text)

    def submit(self, *options):
        """The job's id."""
        own = ["--parsable", f"--chdir={self.user.folder}", "--open-mode=append", "--output=out-%j.txt"]
        return self.slurm.run("sbatch", *own, *options, str(self.path))

    def output(self, job="1"):
        path = self.user.folder / f"out-{job}.txt"
        return path.read_text() if path.exists() else ""

    def await_end(self):
        until(lambda: not self.slurm.queue(), 400)

    def runs(self):
        return runs_of(self.user)

    def await_run(self, number=1):
        until(lambda: len(self.runs()) >= number or not self.slurm.queue())
        assert len(self.runs()) >= number, self.output()
        return self.runs()[number - 1]


def script(slurm, user, *lines, directives=""):
    return Script(slurm, user, "\n".join(["#!/bin/bash", f"#SBATCH --comment=test {directives}", *lines, ""]))


def runs_of(user):
    """Those in the user's folder, oldest first. They are ended with the test."""
    known = {run.path for run in user.runs}
    for path in user.folder.glob("clusterrun-runs/*/"):
        journal = RunDir(path).journal
        if path not in known and journal.exists() and '"submitted"' in journal.read_text():
            user.runs.append(Run(user, path))
    return sorted(user.runs, key=lambda run: run.journal().created_at)
