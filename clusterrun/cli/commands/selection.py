"""What a command is about: one run, or a group that is shown as a table and as a JSON list."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from clusterrun import api
from clusterrun.cli.views import run_table, run_view
from clusterrun.runs.journal.status import RunStatus

Shown = TypeVar("Shown")


@dataclass(frozen=True)
class Selection:
    runs: Sequence[RunStatus]
    is_group: bool = False

    @staticmethod
    def named(name: str) -> Selection:
        runs = api.recorded(name)
        return Selection(runs, is_group=len(runs) > 1 or bool(runs[0].sweep and runs[0].sweep.startswith(name)))

    @property
    def name(self) -> str | None:
        """None for runs that are not one sweep."""
        if not self.is_group:
            return self.runs[0].id
        sweeps = {run.sweep for run in self.runs}
        return sweeps.pop() if len(sweeps) == 1 else None

    def label(self, run: RunStatus) -> str:
        """What goes before a line about one of the runs."""
        return f"{run.id}: " if self.is_group else ""

    def refreshed(self) -> Selection:
        return replace(self, runs=api.statuses(self.runs))

    def as_text(self, *, in_full: bool) -> str:
        return run_table.table(self.runs, in_full=in_full) if self.is_group else run_view.details(self.runs[0])

    def as_json(self) -> str:
        if self.is_group:
            return "".join(_json_list(map(_json_line, self.runs)))
        return json.dumps(run_view.as_json(self.runs[0]), indent=2)


def print_all_runs(*, as_json: bool, in_full: bool) -> None:
    """Prints what a Selection of all the user's runs would, and keeps no more of each run than is printed."""
    if as_json:
        sys.stdout.writelines(_json_list(_of_all_runs(_json_line)))
        print()
    else:
        print(run_table.table_of_rows(_of_all_runs(run_table.row), in_full=in_full))


def _of_all_runs(view: Callable[[RunStatus], Shown]) -> list[Shown]:
    """The view of each run, oldest first."""
    placed = [(run.place_in_a_list, view(run)) for run in api.each_status()]
    placed.sort(key=lambda pair: pair[0])
    return [shown for _, shown in placed]


def _json_line(run: RunStatus) -> str:
    """A list has one line for each run: indenting a thousand takes longer than reading them."""
    return json.dumps(run.as_json())


def _json_list(lines: Iterable[str]) -> Iterator[str]:
    yield "["
    for index, line in enumerate(lines):
        yield f",\n {line}" if index else line
    yield "]"
