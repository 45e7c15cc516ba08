"""The commands of a login node: `--help`, `status` over many runs, and whether any imports torch."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from benchmarks import peers
from benchmarks.results import Figure, ratio
from benchmarks.workspace import complete, program, submit
from clusterrun.runs import registry
from clusterrun.runs.files import append_line
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir

CLUSTERRUN = str(Path(sys.executable).with_name("clusterrun"))
STILL_RUNNING = 100
MOST_SECONDS = {1000: 1, 10_000: 2}  # for `status`, by the number of runs
MOST_MEBIBYTES = 100
KILLED_ONCE = """
import clusterrun, os
clusterrun.beat()
if os.environ["CLUSTERRUN_ATTEMPT"] == "1":
    os.kill(os.getpid(), 9)
"""


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    helps = {"clusterrun": CLUSTERRUN, "torchx": peers.executable("torchx")}
    rounds = [{name: _seconds([path, "--help"]) for name, path in helps.items()} for _ in range(7 * repeats)]
    seconds = {name: [each[name] for each in rounds] for name in helps}
    for name in helps:
        yield Figure("--help", name, seconds[name], "s")
    yield ratio("--help", "clusterrun / torchx", seconds["clusterrun"], seconds["torchx"], 1)

    model = complete(submit(folder, [sys.executable, "-c", KILLED_ONCE], ranks=1))
    commands = _login_commands(folder, model)
    guilty = [" ".join(command[:2]) for command in commands if _imports_torch(command, folder)]
    yield Figure("Commands that import torch", f"{len(commands)} tried", [len(guilty)], "", 0, ", ".join(guilty))

    for runs in MOST_SECONDS:
        with mock.patch.dict(os.environ):
            yield from _status_over(runs, folder / str(runs), model, 3 * repeats)


def _status_over(runs: int, folder: Path, model: RunStatus, repeats: int) -> Iterator[Figure]:
    what = f"status over {runs:,} runs"
    calls = _stage_runs(folder, model, runs)
    counts = []
    for form, argv in (("table", [CLUSTERRUN, "status"]), ("json", [CLUSTERRUN, "status", "--json"])):
        timings = []
        for _ in range(repeats):
            calls.write_text("")
            timings.append(_seconds(argv))
            counts.append(len(calls.read_text()))
        yield Figure(what, f"{form}, time", timings, "s", at_most=MOST_SECONDS[runs])
        yield Figure(what, f"{form}, memory", [_peak_mebibytes(argv)], "MiB", at_most=MOST_MEBIBYTES)
    if not all(counts):
        raise RuntimeError("status took the running runs for ended: the stand-in for squeue no longer fits")
    yield Figure(what, "calls to SLURM", counts, "", at_most=1)


def _peak_mebibytes(argv: Sequence[str]) -> float:
    """A process begins with its parent's peak, so a small one starts the command."""
    done = subprocess.run(program("peak_memory", *argv), check=True, capture_output=True, text=True)
    return int(done.stdout) / 1024


def _seconds(argv: Sequence[str]) -> float:
    began = time.perf_counter()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def _login_commands(folder: Path, run: RunStatus) -> list[list[str]]:
    (folder / "old.sbatch").write_text("#!/bin/bash\n#SBATCH --nodes=1\npython train.py\n")
    return [
        *([name, run.id] for name in ("status", "wait", "logs", "explain", "report", "cancel", "resume")),
        ["submit", "job.yaml", "--dry-run"],
        ["submit", "job.yaml", "--local", "--wait"],
        ["import", "old.sbatch"],
        ["cluster", "show"],
        ["--help"],
    ]


def _imports_torch(command: list[str], folder: Path) -> bool:
    argv = [sys.executable, "-X", "importtime", "-m", "clusterrun", *command]
    return bool(re.search(r"\| +torch$", subprocess.run(argv, cwd=folder, capture_output=True, text=True).stderr, re.M))


def _stage_runs(folder: Path, model: RunStatus, runs: int) -> Path:
    """Copies of a real journal, as SLURM runs. A script stands in for `squeue`; it marks each call in the file."""
    os.environ["CLUSTERRUN_HOME"] = str(folder / "crowded")
    queue, calls, squeue = [], folder / "calls", folder / "bin" / "squeue"
    for number in range(1, runs + 1):
        run, running = RunDir(folder / "copies" / str(number)), number > runs - STILL_RUNNING
        run.path.mkdir(parents=True)
        changes = {"id": f"run-{number}", "local": False, "job_id": str(number)}
        for event in model.events[:-1] if running else model.events:
            append_line(run.journal, event | {key: changes[key] for key in changes.keys() & event.keys()})
        for attempt in model.attempts:
            run.attempt(attempt.number).create()
            progress = RunDir(model.run_dir).attempt(attempt.number).progress
            run.attempt(attempt.number).progress.write_bytes(progress.read_bytes())
        registry.register(f"run-{number}", run)
        queue += [f"{number}\tRUNNING\t{run.path}\tNone\n"] * running
    squeue.parent.mkdir()
    squeue.write_text(f"#!/bin/sh\nprintf x >> '{calls}'\ncat <<'END'\n{''.join(queue)}END\n")
    squeue.chmod(0o700)
    os.environ["PATH"] = f"{squeue.parent}{os.pathsep}{os.environ['PATH']}"
    return calls
