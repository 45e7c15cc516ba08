"""The time that an unchanged framework program loses to a hang one minute after its checkpoint, with 3 s timeouts."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import tools
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.results import Figure, ratio
from benchmarks.trial import Scenario, Trial, figures, quickest, recovered, values

TIMEOUT_SECONDS = 3
STEPS_AN_EPOCH = 240
STEPS_A_MINUTE = 120
# The first epoch only makes the checkpoint, so its steps take no time.
SCENARIO = Scenario(
    "hang",
    steps=STEPS_AN_EPOCH + STEPS_A_MINUTE + 1,
    step_seconds=60 / STEPS_A_MINUTE,
    save_every=STEPS_AN_EPOCH,
    timeout=TIMEOUT_SECONDS,
    quick_steps=STEPS_AN_EPOCH,
)
# Steps sleep, so a round's trials can overlap. Their first epochs end this far apart, so they restart one at a time.
STAGGER_SECONDS = 15
RESTART_SECONDS = 45
PATIENCE_SECONDS = RESTART_SECONDS + 90


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    compared = {framework: tools.for_framework(framework) for framework in FRAMEWORKS}
    trials = {framework: list[Trial]() for framework in FRAMEWORKS}
    for _ in range(repeats):
        for framework in FRAMEWORKS:
            trials[framework] += _until_restarted(folder, compared[framework])
    for framework, name in FRAMEWORKS.items():
        for trial in trials[framework]:
            trial.wait_for(Trial.time_lost, PATIENCE_SECONDS)
        yield from _figures(f"Time lost to a hang, {name}", trials[framework], ours=compared[framework][0])


def _until_restarted(folder: Path, compared: Sequence[tools.Tool]) -> list[Trial]:
    """One trial of each tool. Those that redo the lost minute go on doing so in the background."""
    trials: list[Trial] = []
    next_start = time.monotonic()
    for tool in compared:
        time.sleep(max(0, next_start - time.monotonic()))
        next_start = time.monotonic() + STAGGER_SECONDS
        trials.append(Trial(folder, tool, SCENARIO))
    for trial in trials:
        trial.wait_for(Trial.to_next_step, RESTART_SECONDS)
        if trial.to_next_step() is None:
            trial.end()
    return trials


def _figures(what: str, trials: Sequence[Trial], ours: tools.Tool) -> Iterator[Figure]:
    lost = values(trials, Trial.time_lost)
    yield from figures(what, lost)
    best = quickest(seconds for tool, seconds in lost.items() if tool is not ours)
    yield ratio(what, "clusterrun / best peer", recovered(lost[ours]), best, 0.25)
    less_startup = recovered(values(trials, Trial.time_lost_but_for_startup)[ours])
    yield Figure(what, "clusterrun, less the start-up", less_startup, "s", at_most=TIMEOUT_SECONDS + 3)
