"""`status` for several runs: one row each."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator, Sequence

from clusterrun.cli import output
from clusterrun.cli.views import summary
from clusterrun.runs.journal.status import RunStatus

_HEADING = ("RUN", "STATE", "STEP", "RATE", "LEFT", "BATCH", "ATTEMPTS")
_MOST_ENDED = 15


def table(runs: Sequence[RunStatus], *, in_full: bool = False) -> str:
    """A pipe gets every run, on one line each. A terminal gets the recent ones, folded to its width."""
    if not runs:
        return "No runs yet. Write a job file with `clusterrun init`, and start it with `clusterrun submit job.yaml`."
    terminal = output.is_terminal()
    shown = _recent(runs) if terminal and not in_full else runs
    heading, *rows = output.padded([_HEADING, *map(_cells, shown)])
    now = time.time()
    notes_at = len(output.GAP.join([*heading, ""]))
    notes = [_note(run, now) for run in shown]
    folded = terminal and notes_at + min(60, max(map(len, notes))) > output.width()
    lines = [output.paint(output.GAP.join(heading if folded else [*heading, "LAST EVENT"]).rstrip(), "bold")]
    for run, row, note in zip(shown, rows, notes, strict=True):
        row[1] = output.paint(row[1], output.STATE_COLOURS[run.state])
        colour = "yellow" if summary.flags(run) or summary.stall(run) else "dim" if folded else None
        if folded:
            lines += [output.GAP.join(row).rstrip(), output.paint(output.wrap(output.cut(note, 220), "  "), colour)]
        else:
            lines.append(output.GAP.join([*row, output.paint(_fitted(run, note, notes_at, terminal), colour)]))
    if terminal:
        lines += _footer(shown, len(runs) - len(shown))
    return "\n".join(lines)


def tally(runs: Sequence[RunStatus]) -> str:
    return ", ".join(f"{number} {state}" for state, number in collections.Counter(run.state for run in runs).items())


def _recent(runs: Sequence[RunStatus]) -> list[RunStatus]:
    ended = sorted((run for run in runs if run.state.final), key=lambda run: run.ended_at or 0)
    old = {id(run) for run in ended[:-_MOST_ENDED]}
    return [run for run in runs if id(run) not in old]


def _cells(run: RunStatus) -> tuple[str, ...]:
    figures = summary.step(run), summary.rate(run), summary.time_left(run), summary.batch(run), str(len(run.attempts))
    return output.one_line(run.id), str(run.state), *figures


def _note(run: RunStatus, now: float) -> str:
    return output.one_line(
        "; ".join(filter(None, [*summary.flags(run), " ".join(run.variant), summary.last_event(run, now)]))
    )


def _fitted(run: RunStatus, note: str, notes_at: int, terminal: bool) -> str:
    """The flags are never cut off."""
    return (
        output.cut(note, max(output.width() - notes_at, len("; ".join(summary.flags(run))) + 3)) if terminal else note
    )


def _footer(shown: Sequence[RunStatus], hidden: int) -> Iterator[str]:
    for sweep in dict.fromkeys(run.sweep for run in shown if run.sweep):
        yield output.wrap(f"Sweep {sweep}: {tally([run for run in shown if run.sweep == sweep])}.")
    if any(summary.time_left(run).startswith("<") for run in shown):
        yield output.paint("< marks the time left in the allocation, where the last step is not known.", "dim")
    if hidden:
        yield output.paint(f"{hidden} that ended earlier are listed by `clusterrun status --all`.", "dim")
