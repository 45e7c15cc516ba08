"""The steps that an unchanged framework program makes again after a preemption, and after a time limit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import clusterrun
from benchmarks.cluster import HOW_TO_GET_IT, Cluster, has_slurm, running_cluster
from benchmarks.frameworks import FRAMEWORKS
from benchmarks.results import Figure
from benchmarks.trial import Event, Scenario, read_events, set_up
from benchmarks.workspace import program, submit, until
from clusterrun.runs.layout import RunDir

STOPS = {"preempted": "a preemption", "time_limit": "a time limit"}  # by cause, in the order in which they come
# No epoch ends, so the program never saves of its own accord. Nor does the fault's step come.
SCENARIO = Scenario("none", steps=5000, step_seconds=0.5, save_every=5000)
STEPS_BEFORE_PREEMPTION = 5
PATIENCE_SECONDS = 240


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    if not has_slurm():
        yield Figure("Steps redone", "", [], "", note=HOW_TO_GET_IT)
        return
    with running_cluster() as cluster:
        rounds = [_meet_both_stops(folder / str(number), cluster) for number in range(repeats)]
    for index, stop in enumerate(STOPS.values()):
        for framework, name in FRAMEWORKS.items():
            yield Figure(f"Steps redone after {stop}", name, [each[framework][index] for each in rounds], "", at_most=1)


def _meet_both_stops(folder: Path, cluster: Cluster) -> dict[str, list[int]]:
    """The three programs run side by side. For each, the steps redone after each stop."""
    runs = {framework: _submit(folder / framework, framework) for framework in FRAMEWORKS}
    _await_steps(runs, attempt=1, steps=STEPS_BEFORE_PREEMPTION)
    urgent = cluster.run("sbatch", "--parsable", "-p", "high", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 999")
    if not until(lambda: cluster.job(urgent, "State") == "RUNNING", PATIENCE_SECONDS):
        raise RuntimeError("The job that should preempt the others never started")
    cluster.run("scancel", urgent)
    _await_steps(runs, attempt=len(STOPS) + 1, steps=1)
    for run in runs.values():
        causes = [attempt.cause for attempt in clusterrun.cancel(run.path).attempts]
        if causes[: len(STOPS)] != list(STOPS):
            raise RuntimeError(f"{run.path} met other stops than were planned: {causes}")
    return {framework: _steps_redone(_events_by_attempt(run)) for framework, run in runs.items()}


def _submit(folder: Path, framework: str) -> RunDir:
    folder.mkdir(parents=True)
    set_up(folder, SCENARIO)
    return submit(folder, program("in_a_framework", framework), slurm={"partition": "low", "time": "1m"})


def _await_steps(runs: dict[str, RunDir], *, attempt: int, steps: int) -> None:
    def has_made_them(run: RunDir) -> bool:
        attempts = _events_by_attempt(run)
        return len(attempts) >= attempt and sum(event.name == "step" for event in attempts[attempt - 1]) >= steps

    if not until(lambda: all(map(has_made_them, runs.values())), PATIENCE_SECONDS):
        raise RuntimeError(f"Not every run made {steps} steps in its attempt {attempt}")


def _events_by_attempt(run: RunDir) -> list[list[Event]]:
    attempts: list[list[Event]] = []
    for event in read_events(run.path.parent):
        if event.name == "began":
            attempts.append([])
        attempts[-1].append(event)
    return attempts


def _steps_redone(attempts: Sequence[Sequence[Event]]) -> list[int]:
    """After each stop. A step counts from its forward pass, so one that the stop cut short is redone too."""
    begun = [[event.step for event in attempt if event.name == "forward"] for attempt in attempts]
    return [begun[stop][-1] - begun[stop + 1][0] + 1 for stop in range(len(STOPS))]
