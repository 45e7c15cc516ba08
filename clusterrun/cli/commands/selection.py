"""What a command is about: one run, or a group that is shown as a table and as a JSON list."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clusterrun import api
from clusterrun.cli.views import run_table, run_view
from clusterrun.runs.journal.status import RunStatus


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
        if self.is_group:  # a run to a line: indenting a thousand takes longer than reading them
            return "[" + ",\n ".join(json.dumps(run.as_json()) for run in self.runs) + "]"
        return json.dumps(run_view.as_json(self.runs[0]), indent=2)
