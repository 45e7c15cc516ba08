"""Two ways to show runs as they go: a panel that redraws itself, and plain lines for a pipe."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from clusterrun.cli import output
from clusterrun.cli.views import run_table, run_view, summary
from clusterrun.cli.views.rank_view import rank_lines
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus

if TYPE_CHECKING:
    from rich.live import Live

_REDRAW_SECONDS = 0.5
_FIRST_LINE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 300.0


class Display(Protocol):
    def say(self, text: str) -> None: ...

    def update(self, runs: Sequence[RunStatus]) -> None: ...


@contextlib.contextmanager
def open_display(*, is_group: bool) -> Iterator[Display]:
    if not output.is_terminal():
        yield _Lines(is_group)
        return
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(file=sys.stdout), auto_refresh=False, transient=True) as live:
        yield _Panel(live, is_group)


class _Panel:
    def __init__(self, live: Live, is_group: bool) -> None:
        from rich.text import Text

        self._live = live
        self._is_group = is_group
        self._text = Text.from_ansi
        self._draw_at = 0.0

    def say(self, text: str) -> None:
        self._live.console.print(self._text(text), soft_wrap=True)

    def update(self, runs: Sequence[RunStatus]) -> None:
        if (began := time.monotonic()) >= self._draw_at:
            panel = run_table.table(runs) if self._is_group else run_view.panel(runs[0])
            self._live.update(self._text(f"\n{panel}"), refresh=True)
            # A job of thousands of nodes is read less often.
            self._draw_at = began + max(_REDRAW_SECONDS, 10 * (time.monotonic() - began))


class _Lines:
    """Ever more rarely, so that a week's run leaves a log that can be read."""

    def __init__(self, is_group: bool) -> None:
        self._is_group = is_group
        self._pause = _FIRST_LINE_SECONDS
        self._print_at = time.monotonic() + self._pause
        self._last: dict[str, str] = {}

    def say(self, text: str) -> None:
        print(text, flush=True)

    def update(self, runs: Sequence[RunStatus]) -> None:
        if time.monotonic() < self._print_at:
            return
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE_SECONDS)
        self._print_at = time.monotonic() + self._pause
        for run in runs:
            text = output.one_line("; ".join([summary.progress_line(run), *summary.flags(run)]))
            if not run.state.final and (run.state is State.RUNNING or text != self._last.get(run.id)):
                self._last[run.id] = text
                label = f"{run.id}: " if self._is_group else ""
                self.say(f"{output.clock(time.time())}  {label}{text}")
                for line in () if self._is_group else rank_lines(run):
                    self.say(f"{'':10}{line}")
