"""The memory and processor time of the worker and the supervisor, in healthy runs of two ranks."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.results import Figure
from benchmarks.workspace import end_processes_in, program, submit, until
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.orders import read_launch
from clusterrun.runs.live.progress import read_progress

STEPS = 1_000_000
WINDOW_SECONDS = 10
MEMORY_TARGETS = {"worker": 60, "supervisor": 80, "restarter": None}


class Watched:
    def __init__(self, folder: Path, step_seconds: float) -> None:
        self.run: RunDir = submit(folder, program("endless", step_seconds, "--torch"))
        if not until(self.steps, 180):
            raise RuntimeError(f"{self.run.path} made no step")
        supervisor = psutil.Process(read_launch(self.run.attempt(1).launch).supervisor_pid)
        self.processes = {
            "worker": supervisor.children(),
            "supervisor": [supervisor],
            "restarter": [supervisor.parent()],
        }

    def steps(self) -> int:
        progress = read_progress(self.run.attempt(1))
        return progress.steps if progress else 0

    def mebibytes(self) -> dict[str, float]:
        return {role: max(p.memory_info().rss for p in each) / 2**20 for role, each in self.processes.items()}

    def percent_of_a_core(self) -> dict[str, float]:
        """Of the busier worker: one on each node is also the link to shared storage."""
        before = {process: _processor_seconds(process) for each in self.processes.values() for process in each}
        time.sleep(WINDOW_SECONDS)
        return {
            role: 100 * max(_processor_seconds(process) - before[process] for process in each) / WINDOW_SECONDS
            for role, each in self.processes.items()
        }


def _processor_seconds(process: psutil.Process) -> float:
    """To the nanosecond; psutil's ticks are a tenth of the whole figure."""
    return time.clock_gettime(~process.pid << 3 | 2)  # what clock_getcpuclockid(3) gives on Linux


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    watched = Watched(folder / "quick", 0)
    first_step, memory, quick = watched.steps(), [watched.mebibytes()], []
    while len(quick) < repeats or watched.steps() < first_step + STEPS:
        quick.append(watched.percent_of_a_core())
        memory.append(watched.mebibytes())
    steps = watched.steps() - first_step
    end_processes_in(folder / "quick")
    # Between two steps, the worker also looks at the program's processes for signs of work.
    watched = Watched(folder / "slow", 5)
    slow = [watched.percent_of_a_core() for _ in range(repeats)]

    for role, target in MEMORY_TARGETS.items():
        growth = f"{memory[-1][role] - memory[0][role]:+.2f} MiB over {steps:,} steps"
        yield Figure("Resident memory", role, [sample[role] for sample in memory], "MiB", target, growth)
    for role in ("worker", "supervisor"):  # the restarter only waits
        for pace, windows in ("quick steps", quick), ("steps of 5 s", slow):
            yield Figure("Processor use", f"{role}, {pace}", [window[role] for window in windows], "% of a core", 1)
