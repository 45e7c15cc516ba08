"""`status` for several runs: one row each."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clusterrun.cli import output
from clusterrun.cli.views import summary
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus

_HEADING = ("RUN", "STATE", "STEP", "RATE", "LEFT", "BATCH", "ATTEMPTS")
_STATE_COLUMN = _HEADING.index("STATE")
_LEFT_COLUMN = _HEADING.index("LEFT")
_MOST_ENDED = 15


@dataclass(frozen=True, slots=True)
class Row:
    """All that the table needs of a run. It is far smaller than the run's status, which holds the whole journal."""

    cells: tuple[str, ...]  # as in _HEADING
    note: str  # the flags, then the last event
    flags: str
    stalled: bool
    state: State
    ended_at: float | None
    sweep: str | None


def row(run: RunStatus) -> Row:
    figures = summary.step(run), summary.rate(run), summary.time_left(run), summary.batch(run), str(len(run.attempts))
    flags = "; ".join(summary.flags(run))
    note = "; ".join(filter(None, [flags, " ".join(run.variant), summary.last_event(run, time.time())]))
    return Row(
        cells=(output.one_line(run.id), str(run.state), *figures),
        note=output.one_line(note),
        flags=flags,
        stalled=bool(summary.stall(run)),
        state=run.state,
        ended_at=run.ended_at,
        sweep=run.sweep,
    )


def table(runs: Sequence[RunStatus], *, in_full: bool = False) -> str:
    return table_of_rows([row(run) for run in runs], in_full=in_full)


def table_of_rows(rows: Sequence[Row], *, in_full: bool) -> str:
    """A pipe gets every run, on one line each. A terminal gets the recent ones, folded to its width."""
    if not rows:
        return "No runs yet. Write a job file with `clusterrun init`, and start it with `clusterrun submit job.yaml`."
    terminal = output.is_terminal()
    shown = _recent(rows) if terminal and not in_full else rows
    heading, *padded = output.padded([_HEADING, *(each.cells for each in shown)])
    notes_at = len(output.GAP.join([*heading, ""]))
    room = output.width() - notes_at
    folded = terminal and min(60, max(len(each.note) for each in shown)) > room
    lines = [output.paint(output.GAP.join(heading if folded else [*heading, "LAST EVENT"]).rstrip(), "bold")]
    for each, cells in zip(shown, padded, strict=True):
        if not terminal:
            lines.append(output.GAP.join([*cells, each.note]))
            continue
        cells[_STATE_COLUMN] = output.paint(cells[_STATE_COLUMN], output.STATE_COLOURS[each.state])
        colour = "yellow" if each.flags or each.stalled else "dim" if folded else None
        if folded:
            lines.append(output.GAP.join(cells).rstrip())
            lines.append(output.paint(output.wrap(output.cut(each.note, 220), "  "), colour))
        else:
            lines.append(output.GAP.join([*cells, output.paint(_fitted_note(each, room), colour)]))
    if terminal:
        lines += _footer(shown, len(rows) - len(shown))
    return "\n".join(lines)


def tally(runs: Sequence[RunStatus | Row]) -> str:
    return ", ".join(f"{number} {state}" for state, number in collections.Counter(run.state for run in runs).items())


def _recent(rows: Sequence[Row]) -> list[Row]:
    ended = sorted((each for each in rows if each.state.final), key=lambda each: each.ended_at or 0)
    old = {id(each) for each in ended[:-_MOST_ENDED]}
    return [each for each in rows if id(each) not in old]


def _fitted_note(each: Row, room: int) -> str:
    """The flags are never cut off."""
    return output.cut(each.note, max(room, len(each.flags) + len("...")))


def _footer(shown: Sequence[Row], hidden: int) -> Iterator[str]:
    sweeps = collections.defaultdict(list)
    for each in shown:
        if each.sweep:
            sweeps[each.sweep].append(each)
    for sweep, members in sweeps.items():
        yield output.wrap(f"Sweep {sweep}: {tally(members)}.")
    if any(each.cells[_LEFT_COLUMN].startswith("<") for each in shown):
        yield output.paint("< marks the time left in the allocation, where the last step is not known.", "dim")
    if hidden:
        yield output.paint(f"{hidden} that ended earlier are listed by `clusterrun status --all`.", "dim")
