"""One tool meets a fault. All times are taken by the program, on the machine's monotonic clock."""

from __future__ import annotations

import copy
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from benchmarks.results import Figure
from benchmarks.tools import Tool
from benchmarks.workspace import end_processes_in, until

_START_SECONDS = 180


@dataclass(frozen=True)
class Scenario:
    fault: str  # on rank 1, at the start of a step
    steps: int  # up to each fault
    step_seconds: float
    save_every: int
    timeout: float | None = None
    faults: int = 1
    quick_steps: int = 0  # the first so many take no time


@dataclass(frozen=True)
class Event:
    name: str  # began, forward, step or fault
    step: int
    time: float


def set_up(folder: Path, scenario: Scenario) -> None:
    """Writes the files that the program expects in its folder."""
    (folder / "scenario.json").write_text(json.dumps(asdict(scenario)))
    (folder / "events.jsonl").touch()


def read_events(folder: Path) -> list[Event]:
    whole_lines = (folder / "events.jsonl").read_text().split("\n")[:-1]
    return [Event(*json.loads(line)) for line in whole_lines]


class Trial:
    def __init__(self, parent: Path, tool: Tool, scenario: Scenario) -> None:
        """Returns once the program is training."""
        self.tool, self._scenario, self._folder = tool, scenario, Path(mkdtemp(dir=parent))
        self._number = 0  # of the fault that the figures are about
        set_up(self._folder, scenario)
        self._launcher = tool.start(self._folder, scenario.timeout, scenario.save_every)
        if not until(lambda: any(event.name == "step" for event in self._events()), _START_SECONDS):
            raise RuntimeError(f"{tool.name} made no step in {self._folder}")

    def at_fault(self, number: int) -> Trial:
        view = copy.copy(self)
        view._number = number
        return view

    def wait_for(self, figure: Callable[[Trial], float | None], patience: float) -> None:
        """Until the figure is known, or `patience` seconds after the fault."""
        if not until(self._since_fault, _START_SECONDS + self._scenario.steps * self._scenario.step_seconds):
            raise RuntimeError(f"the fault never fired under {self.tool.name}, in {self._folder}")
        until(lambda: figure(self) is not None, patience - self.seconds_since_fault())

    def end(self) -> None:
        end_processes_in(self._folder)

    def seconds_since_fault(self) -> float:
        return time.monotonic() - self._since_fault()[0].time

    def to_next_step(self) -> float | None:
        return self._until_step(0)

    def before_program_starts(self) -> float | None:
        """The tool's own part: from the fault to the first line of the process that went on to step."""
        events = self._since_fault()
        stepped = next((event.time for event in events if event.name == "step"), 0.0)
        starts = [event.time for event in events if event.name == "began" and event.time < stepped]
        return starts[-1] - events[0].time if starts else None

    def time_lost(self) -> float | None:
        """How much later than in an undisturbed run the interrupted step ended."""
        seconds = self._until_step(self._scenario.steps * (self._number + 1))
        return seconds and seconds - self._scenario.step_seconds

    def time_lost_but_for_startup(self) -> float | None:
        """The start-up runs from the restarted program's first line to its first forward pass."""
        lost, started = self.time_lost(), self.before_program_starts()
        if lost is None or started is None:
            return None
        fault, *later = self._since_fault()
        first_forward = next(event.time for event in later if event.name == "forward") - fault.time
        return lost - (first_forward - started)

    def _until_step(self, number: int) -> float | None:
        events = self._since_fault()
        return next((e.time - events[0].time for e in events if e.name == "step" and e.step >= number), None)

    def _since_fault(self) -> list[Event]:
        """The fault, and what later processes did."""
        events = self._events()
        faults = [event for event in events if event.name == "fault"]
        if len(faults) <= self._number:
            return []
        fault = faults[self._number]
        restart = min((e.time for e in events if e.name == "began" and e.time > fault.time), default=float("inf"))
        return [fault, *(event for event in events if event.time >= restart)]

    def _events(self) -> list[Event]:
        return read_events(self._folder)


def values(trials: Iterable[Trial], figure: Callable[[Trial], float | None]) -> dict[Tool, list[float | None]]:
    """By tool; None for a trial that did not recover."""
    found: dict[Tool, list[float | None]] = {}
    for trial in trials:
        found.setdefault(trial.tool, []).append(figure(trial))
    return found


def recovered(seconds: Iterable[float | None]) -> list[float]:
    return [each for each in seconds if each is not None]


def quickest(of_each_tool: Iterable[Iterable[float | None]]) -> list[float]:
    """The times of the tool with the lowest median. Empty if none ever recovered."""
    return min(filter(None, map(recovered, of_each_tool)), key=median, default=[])


def figures(
    what: str, by_tool: Mapping[Tool, Sequence[float | None]], at_most: float | None = None
) -> Iterator[Figure]:
    for tool, seconds in by_tool.items():
        note = f"{seconds.count(None)} of {len(seconds)} did not recover" if None in seconds else ""
        yield Figure(what, tool.name, recovered(seconds), "s", at_most, note)
