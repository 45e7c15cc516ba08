"""Commands that stay with a run or a sweep: the journal, told as it grows, above a view of the present."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace

import typer

from clusterrun import api
from clusterrun.cli import formatting, output
from clusterrun.cli.commands.selection import Selection
from clusterrun.cli.views import run_table, summary
from clusterrun.cli.views.displays import open_display
from clusterrun.records import events
from clusterrun.records.state import State
from clusterrun.runs.journal.event_text import describe
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import cautions, state_sentence

INTERRUPTED = 130
_EVENTS_RECALLED = 8


def announce(selection: Selection, *, wait: bool, as_json: bool) -> None:
    if not as_json:
        print(_started(selection), flush=True)
    if wait:
        wait_for(selection, as_json=as_json, owns=True)
    else:
        print(selection.as_json() if as_json else f"Follow it with `clusterrun status {selection.name} --watch`.")


def wait_for(selection: Selection, *, as_json: bool, owns: bool = False) -> None:
    """Ctrl-C ends a local run that this command started, as it would end the program. Any other run goes on."""
    told = [_since_submission(run) if owns else len(run.history) for run in selection.runs]
    selection = _follow(selection, told, cancel if owns and selection.runs[0].local else _detach, as_json=as_json)
    if as_json:
        print(selection.as_json())
    else:
        print(selection.as_text(in_full=True) if selection.is_group else ending(selection.runs[0]))
    raise typer.Exit(0 if all(run.state is State.COMPLETED for run in selection.runs) else 1)


def watch(selection: Selection, *, as_json: bool) -> Selection:
    """Returns the runs as they ended. In a list, those without a journal can't be followed, and are left out."""
    if selection.is_group:
        selection = replace(selection, runs=[run for run in selection.runs if run.history])
    told = [len(run.history) if selection.is_group or run.state.final else _recalled(run) for run in selection.runs]
    return _follow(selection, told, _detach, as_json=as_json)


def cancel(selection: Selection) -> None:
    selection = selection.refreshed()
    live = [run for run in selection.runs if not run.state.final]
    if not live:
        states = run_table.tally(selection.runs) if selection.is_group else selection.runs[0].state
        print(f"{selection.name} has already ended: {states}.")
        return
    share = f"{formatting.count(len(live), 'run')} of " if selection.is_group else ""
    print(f"Cancelling {share}{selection.name}.", flush=True)
    for before, after in zip(live, api.cancel_all(live), strict=True):
        for event in after.history[len(before.history) :]:
            if isinstance(event, events.Rescue):
                print(output.wrap(event.text, selection.label(after)))
        print(ending(after))


def ending(run: RunStatus) -> str:
    lines = [output.paint(state_sentence(run.id, run.state), output.STATE_COLOURS[run.state])]
    lines += map(output.wrap, cautions(run))
    if (attempt := summary.fatal_attempt(run)) and attempt.diagnosis and attempt.diagnosis.traceback:
        lines.insert(0, output.plain(attempt.diagnosis.traceback))
    if run.state is State.FAILED:
        lines.append(f"For the whole story: clusterrun explain {run.id}")
    return "\n".join(lines)


def _follow(
    selection: Selection, told: list[int], on_interrupt: Callable[[Selection], None], *, as_json: bool
) -> Selection:
    """`told` is how many of each run's events are not to be printed."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        try:
            return _narrate(selection, told)
        except KeyboardInterrupt:
            on_interrupt(selection)
            raise typer.Exit(INTERRUPTED) from None


def _narrate(selection: Selection, told: list[int]) -> Selection:
    runs = selection.runs
    with open_display(is_group=selection.is_group) as display:
        for runs in api.follow_all(selection.runs):
            for index, run in enumerate(runs):
                for event in run.history[told[index] :]:
                    if text := describe(event):
                        label = selection.label(run)
                        display.say(output.wrap(label + text, f"{output.clock(event.time)}  "))
                told[index] = len(run.history)
            if not all(run.state.final for run in runs):
                display.update(runs)
    return replace(selection, runs=runs)


def _since_submission(run: RunStatus) -> int:
    return max((n + 1 for n, event in enumerate(run.history) if isinstance(event, events.Submitted)), default=0)


def _recalled(run: RunStatus) -> int:
    """Where the last few events that are worth a line begin."""
    told = [number for number, event in enumerate(run.history) if describe(event)]
    return told[-_EVENTS_RECALLED] if len(told) >= _EVENTS_RECALLED else 0


def _started(selection: Selection) -> str:
    def where(run: RunStatus) -> str:
        return "on this machine" if run.local else f"as SLURM job {run.slurm_job_id}"

    if not selection.is_group:
        return f"Started {selection.name} {where(selection.runs[0])}, in {selection.runs[0].run_dir}"
    lines = [f"  {run.id} {where(run)}: {output.one_line(' '.join(run.variant))}" for run in selection.runs]
    return "\n".join([f"Started the sweep {selection.name}, with {formatting.count(len(lines), 'run')}:", *lines])


def _detach(selection: Selection) -> None:
    text = "The runs go on. To end" if selection.is_group else "The run goes on. To end"
    whom = "one" if selection.name is None else "them" if selection.is_group else "it"
    print(f"\n{text} {whom}: clusterrun cancel {selection.name or 'RUN'}", file=sys.stderr)
