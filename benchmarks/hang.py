"""The time lost to a hang halfway between checkpoints that are two minutes apart, with a timeout of 3 s."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tools
from benchmarks.results import Figure, ratio
from benchmarks.trial import Scenario, Trial, figures, quickest, recovered, values

WHAT = "Time lost to a hang"
SCENARIO = Scenario("hang", steps=121, step_seconds=0.5, save_every=240, timeout=3)
# Steps sleep, so trials can overlap. Started this far apart, they restart one at a time.
STAGGER_SECONDS = 6
RESTART_SECONDS = 25
PATIENCE_SECONDS = RESTART_SECONDS + 1.5 * SCENARIO.steps * SCENARIO.step_seconds


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    trials: list[Trial] = []
    for repeat in range(repeats):
        for tool in (*tools.OURS, *tools.AT_BEST) if repeat else tools.EVERY_TOOL:
            began = time.monotonic()
            trials.append(Trial(folder, tool, SCENARIO))
            time.sleep(max(0, began + STAGGER_SECONDS - time.monotonic()))
        for trial in trials:
            trial.wait_for(Trial.to_next_step, RESTART_SECONDS)
            if trial.to_next_step() is None:
                trial.end()
    for trial in trials:
        if trial.to_next_step() is not None:
            trial.wait_for(Trial.time_lost, PATIENCE_SECONDS)
    lost = values(trials, Trial.time_lost)
    yield from figures(WHAT, lost)
    best = quickest(seconds for tool, seconds in lost.items() if tool not in tools.OURS)
    yield ratio(WHAT, f"{tools.LOOP.name} / best peer", recovered(lost[tools.LOOP]), best, 0.2)
