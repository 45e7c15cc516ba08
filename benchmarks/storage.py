"""Calls that name a file in the run directory (open, stat, rename), from all of a healthy run's processes."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks import tools
from benchmarks.results import Figure
from benchmarks.workspace import end_processes_in, program, until
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.progress import read_progress

WHAT = "Operations on shared storage"
SHAPES = ((1, 1, 1.0), (1, 1, 0.001), (1, 8, 1.0), (8, 1, 1.0))  # nodes, ranks on each, seconds a step
SETTLE_SECONDS = 6  # workers look for orders more often at first
WINDOW_SECONDS = 4


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    if not shutil.which("strace"):
        yield Figure(WHAT, "", [], "", note="not measured: it needs strace")
        return
    runs = {shape: _start_traced(folder / str(number), *shape) for number, shape in enumerate(SHAPES)}
    if not until(lambda: all(map(_steps, runs.values())), 180):
        raise RuntimeError(f"a run in {folder} made no step")
    time.sleep(SETTLE_SECONDS)
    began = time.time()
    time.sleep(repeats * WINDOW_SECONDS)
    end_processes_in(folder)
    for (nodes, ranks, seconds), run in runs.items():
        calls = (line for line in (run.path.parent / "trace").read_text().splitlines() if f'"{run.path}/' in line)
        windows = [(float(line.split()[1]) - began) // WINDOW_SECONDS for line in calls]
        rates = [windows.count(window) / WINDOW_SECONDS for window in range(repeats)]
        yield Figure(WHAT, f"{nodes} node(s) of {ranks} rank(s), steps of {seconds:g} s", rates, "a second")


def _start_traced(folder: Path, nodes: int, ranks: int, step_seconds: float) -> RunDir:
    folder.mkdir()
    job = {"command": program("endless", step_seconds), "resources": {"nodes": nodes, "tasks_per_node": ranks}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "-ttt", "--trace=%file", "--output=trace"]
    submit = [sys.executable, "-m", "clusterrun", "submit", "job.yaml", "--local", "--run-dir=run"]
    tools.launch(folder, [*strace, *submit], {})
    return RunDir(folder / "run")


def _steps(run: RunDir) -> int:
    progress = read_progress(run.attempt(1))
    return progress.steps if progress else 0
