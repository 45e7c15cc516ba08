"""From the SIGKILL of a rank to the next step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import tools
from benchmarks.cluster import HOW_TO_GET_IT, has_slurm, running_cluster
from benchmarks.results import Figure, ratio
from benchmarks.trial import Scenario, Trial, figures, quickest, recovered, values

WHAT = "Crash to the next step"
TO_THE_START = "Crash to the program's new start"
SCENARIO = Scenario("crash", steps=11, step_seconds=0.05, save_every=5)
PATIENCE_SECONDS = 20


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    trials = []
    # Twice, the second time backwards, as the machine's speed drifts by more than the tools differ.
    for tool in (*tools.AT_DEFAULTS, *tools.AT_BEST, *tools.OURS, *reversed((*tools.AT_BEST, *tools.OURS))):
        trials += _crashes(folder, tool, repeats)
    if has_slurm():
        with running_cluster():
            trials += _crashes(folder, tools.ON_SLURM, 2 * repeats)
    else:
        yield Figure(WHAT, tools.ON_SLURM.name, [], "s", note=HOW_TO_GET_IT)
    seconds = values(trials, Trial.to_next_step)
    yield from figures(WHAT, seconds)
    for tool in tools.OURS:
        yield ratio(WHAT, f"{tool.name} / torchrun", recovered(seconds[tool]), _of_torchrun(seconds), 1.25)
    seconds = values(trials, Trial.before_program_starts)
    yield from figures(TO_THE_START, seconds)
    ours = tools.UNMODIFIED
    yield ratio(TO_THE_START, f"{ours.name} / torchrun", recovered(seconds[ours]), _of_torchrun(seconds), 1)


def _crashes(folder: Path, tool: tools.Tool, faults: int) -> list[Trial]:
    """One launch, up to its last fault or the first that it does not recover from."""
    trials = []
    launched = Trial(folder, tool, replace(SCENARIO, faults=faults))
    for trial in map(launched.at_fault, range(faults)):
        trials.append(trial)
        trial.wait_for(Trial.to_next_step, PATIENCE_SECONDS)
        if trial.to_next_step() is None:
            break
    launched.end()
    return trials


def _of_torchrun(seconds: dict[tools.Tool, list[float | None]]) -> list[float]:
    """At the quicker of its two settings."""
    return quickest(each for tool, each in seconds.items() if tool.name.startswith("torchrun"))
