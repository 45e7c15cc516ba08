"""A step of M5 on two ranks in each framework, under clusterrun and under plain torchrun."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools
from benchmarks.results import Figure
from benchmarks.workspace import end_processes_in, program, submit, until

FRAMEWORKS = {"speechbrain": "SpeechBrain", "lightning": "Lightning", "trainer": "the Trainer"}
PAIRS = 16
PATIENCE_SECONDS = 180


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    for (framework, name), clips in itertools.product(FRAMEWORKS.items(), (16, 64)):
        command = program("taking_turns", framework, clips)
        found = [_compare(folder / f"{framework}-{clips}-{number}", command) for number in range(repeats)]
        ratios, milliseconds = zip(*found, strict=True)
        step = f"a step takes {statistics.median(milliseconds):.0f} ms"
        yield Figure(f"clusterrun / torchrun, {name}", f"{clips} clips", ratios, "x", at_most=1.02, note=step)


def _compare(folder: Path, command: list[str]) -> tuple[float, float]:
    """The ratio of the step times, and torchrun's in milliseconds.

    Both jobs stay alive and make one short fit each by turns, as the machine's speed drifts by more than they differ.
    """
    ours, theirs = folder / "clusterrun", folder / "torchrun"
    theirs.mkdir(parents=True)
    submit(ours, command)
    tools.plain_torchrun(theirs, command)
    milliseconds: dict[Path, list[float]] = {ours: [], theirs: []}
    for turn in range(1 + PAIRS):
        for job in (ours, theirs) if turn % 2 else (theirs, ours):
            milliseconds[job].append(_take_turn(job, turn))
    end_processes_in(folder)
    # The first turn waits for the start-up, and warms the caches.
    ratios = [mine / other for mine, other in zip(milliseconds[ours][1:], milliseconds[theirs][1:], strict=True)]
    return statistics.median(ratios), statistics.median(milliseconds[theirs][1:])


def _take_turn(job: Path, turn: int) -> float:
    (job / f"turn-{turn}").touch()
    result = job / f"milliseconds-{turn}"
    if not until(result.exists, PATIENCE_SECONDS):
        raise RuntimeError(f"The program in {job} did not finish its turn {turn}")
    return float(result.read_text())
