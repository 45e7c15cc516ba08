"""From the SIGKILL of a rank to the next step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import tools
from benchmarks.results import Figure, ratio
from benchmarks.trial import Scenario, Trial, figures, recovered, values

WHAT = "Crash to the next step"
SCENARIO = Scenario("crash", steps=11, step_seconds=0.05, save_every=5)
PATIENCE_SECONDS = 20


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    trials = []
    # Twice, the second time backwards, as the machine's speed drifts by more than the tools differ.
    for tool in (*tools.AT_DEFAULTS, *tools.AT_BEST, *tools.OURS, *reversed((*tools.AT_BEST, *tools.OURS))):
        launched = Trial(folder, tool, replace(SCENARIO, faults=repeats))
        for trial in map(launched.at_fault, range(repeats)):
            trials.append(trial)
            trial.wait_for(Trial.to_next_step, PATIENCE_SECONDS)
            if trial.to_next_step() is None:
                break
        launched.end()
    seconds = values(trials, Trial.to_next_step)
    yield from figures(WHAT, seconds)
    torchruns = [recovered(each) for tool, each in seconds.items() if tool.name.startswith("torchrun")]
    best = min(filter(None, torchruns), key=median, default=[])
    for tool in tools.OURS:
        yield ratio(WHAT, f"{tool.name} / torchrun", recovered(seconds[tool]), best, 1.25)
    yield from figures("Crash to the program's new start", values(trials, Trial.before_program_starts))
