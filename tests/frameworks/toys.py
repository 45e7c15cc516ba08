"""Runs the programs in programs/, plainly and under clusterrun, and compares what they did."""

import fcntl
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
FRAMEWORKS = "speechbrain", "lightning", "trainer"
STEPS_IN_AN_EPOCH = {"speechbrain": 3, "lightning": 4, "trainer": 4}  # SpeechBrain drops the odd batch


def environment(framework, options):
    toy = {"steps_in_an_epoch": STEPS_IN_AN_EPOCH[framework], **options}
    env = {"TOY": json.dumps(toy), "HF_HUB_OFFLINE": "1"}
    # To try other releases of the frameworks, name their folders in FRAMEWORKS_PATH.
    if folders := os.environ.get("FRAMEWORKS_PATH"):
        env["PYTHONPATH"] = folders
    return env


class Toy:
    """What a program has left in its folder."""

    def __init__(self, folder):
        self.folder = folder

    def result(self, fit=0):
        return json.loads((self.folder / f"result-{fit}.json").read_text())

    def lines(self, kind, attempt):
        paths = sorted(self.folder.glob(f"{kind}-{attempt}-*.jsonl"))
        return [json.loads(line) for path in paths for line in path.read_text().splitlines()]

    def steps(self, attempt):
        """The samples of each (fit, step), from all ranks."""
        found = {}
        for fit, step, passes in self.lines("ledger", attempt):
            found.setdefault((fit, step), set()).update(sample for samples in passes for sample in samples)
        return found

    @property
    def attempts(self):
        return range(1, 1 + max(int(path.name.split("-")[1]) for path in self.folder.glob("*-*-*.jsonl")))

    def final_steps(self):
        return {step: samples for attempt in self.attempts for step, samples in self.steps(attempt).items()}

    def redone(self):
        """For each attempt after the first, how many of its steps had been made before."""
        made = [set(self.steps(attempt)) for attempt in self.attempts]
        return [len(steps & set().union(*made[:number])) for number, steps in enumerate(made) if number]

    def largest_pass(self, attempt):
        return max(len(samples) for _, _, passes in self.lines("ledger", attempt) for samples in passes)

    def assert_ends_like(self, plain, fit=0):
        assert self.final_steps() == plain.final_steps()
        ours, theirs = self.result(fit), plain.result(fit)
        assert ours.pop("weights") == pytest.approx(theirs.pop("weights"), rel=0, abs=1e-11)
        # The best checkpoint's loss. The frameworks average a validation's losses in single precision.
        assert ours["best"].pop() == pytest.approx(theirs["best"].pop(), rel=1e-5)
        assert ours == theirs


def plain_run(user, framework, ranks=2, **options):
    """Without clusterrun. It is made once, for all tests of the session that ask for the same."""
    env = environment(framework, options)
    session = next(folder for folder in user.folder.parents if not folder.name.startswith("popen-"))
    folder = session / f"plain-{framework}-{ranks}-{hashlib.sha1(repr(env).encode()).hexdigest()[:8]}"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
            command = [sys.executable, *launcher, PROGRAMS / f"with_{framework}.py"]
            done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
            assert (folder / "result-0.json").exists(), done.stderr
            (folder / "done").touch()
    return Toy(folder)


def submit(user, framework, *faults, ranks=2, arguments="", job=(), **options):
    """The job file has a command and its ranks, and whatever is in `job`. There is one of `faults` for each attempt."""
    options["faults"] = {str(attempt): fault for attempt, fault in enumerate(faults, start=1)}
    placement = {"resources": {"tasks_per_node": ranks}} if ranks > 1 else {"launch": "self"}
    command = f"python {PROGRAMS}/with_{framework}.py {arguments}"
    run = user.submit(local=True, command=command, env=environment(framework, options), **placement | dict(job))
    return run, Toy(user.folder)


def notes(status):
    return " ".join(note for attempt in status["attempts"] for note in attempt["notes"])
