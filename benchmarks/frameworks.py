"""A step of M5 on two ranks in each framework, under clusterrun and under plain torchrun.

The machine's speed drifts by more than the launchers differ, so three jobs take turns: one under clusterrun, and two
under torchrun. The second of those is the control, which shows what the method finds where there is no difference.
"""

from __future__ import annotations

import itertools
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median
from unittest import mock

import numpy as np
import psutil

from benchmarks import tools
from benchmarks.results import Figure
from benchmarks.workspace import end_processes_in, processes_in, program, submit, until

FRAMEWORKS = {"speechbrain": "SpeechBrain", "lightning": "Lightning", "trainer": "the Trainer"}
# By default glibc gives a step's activations back to the system, and faults them in again. That takes up to a third of
# the step, by the luck of each process's heap, under either launcher. Without it, our own cost is a larger share.
STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
# One heartbeat. What is due by the clock is made up for after a pause, so a shorter turn would get more than its share.
TURN_SECONDS = 1
UNTIMED_STEPS = 10
PATIENCE_SECONDS = 180


class Job:
    """Between its turns all its processes are stopped, so that no job pays for another's launcher."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: list[psutil.Process] = []
        self._turns: list[tuple[float, float]] = []

    def stop_once_it_trains(self) -> bool:
        if not self._processes and len(self._steps()) > UNTIMED_STEPS:
            # The ranks come first, since their signals begin and end the turn.
            self._processes = sorted(processes_in(self._folder), key=psutil.Process.create_time, reverse=True)
            self._send(signal.SIGSTOP)
        return bool(self._processes)

    def take_turn(self, seconds: float) -> None:
        began = time.monotonic()
        self._send(signal.SIGCONT)
        time.sleep(seconds)
        self._turns.append((began, time.monotonic()))
        self._send(signal.SIGSTOP)

    def milliseconds_a_step(self) -> list[float]:
        """In each turn but the first and the last. A step that a pause splits counts in part for both its turns."""
        lengths = [end - begin for begin, end in self._turns]
        edges = np.cumsum([0, *lengths])  # by a clock that runs only in this job's turns
        steps = np.interp(self._steps(), np.ravel(self._turns), np.repeat(edges, 2)[1:-1])
        made = np.diff(np.interp(edges, steps, range(len(steps))))
        return list(1000 * np.array(lengths[1:-1]) / made[1:-1])

    def _send(self, number: signal.Signals) -> None:
        for process in self._processes:
            process.send_signal(number)  # an error, if a rank has died or been restarted

    def _steps(self) -> list[float]:
        path = self._folder / "steps"
        return list(map(float, path.read_text().split("\n")[:-1])) if path.exists() else []


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    turns = 2 + 2 * repeats
    controls = []
    for (framework, name), clips in itertools.product(FRAMEWORKS.items(), (16, 64)):
        command = program("taking_turns", framework, clips, (turns + 2) * TURN_SECONDS)
        rounds = _compare(folder / f"{framework}-{clips}", command, turns)
        ratios = [ours / mean(theirs) for ours, *theirs in rounds]
        step = f"a step takes {median(mean(theirs) for _, *theirs in rounds):.0f} ms"
        yield Figure(f"clusterrun / torchrun, {name}", f"{clips} clips", ratios, "x", at_most=1.02, note=step)
        controls.append(median(one / other for _, one, other in rounds))
    yield Figure("torchrun / torchrun", "the control", controls, "x", note="the median beside each row above")


def _compare(folder: Path, command: list[str], turns: int) -> list[tuple[float, ...]]:
    """For each round of turns, the milliseconds of a step under clusterrun, torchrun, and torchrun again."""
    ours, *theirs = places = [folder / name for name in ("clusterrun", "torchrun", "control")]
    with mock.patch.dict(os.environ, STEADY_HEAP):
        submit(ours, command)
        for place in theirs:
            place.mkdir()
            tools.plain_torchrun(place, command)
    jobs = [Job(place) for place in places]
    if not until(lambda: sum(job.stop_once_it_trains() for job in jobs) == len(jobs), PATIENCE_SECONDS):
        raise RuntimeError(f"A program in {folder} did not begin to train")
    # The short turns at either end hold the other parts of the steps that are split.
    lengths = [TURN_SECONDS / 4, *[TURN_SECONDS] * turns, TURN_SECONDS / 4]
    for seconds, order in zip(lengths, itertools.cycle(itertools.permutations(jobs))):
        for job in order:
            job.take_turn(seconds)
    end_processes_in(folder)
    return list(zip(*(job.milliseconds_a_step() for job in jobs), strict=True))
