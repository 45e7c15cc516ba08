"""Commands that stay with a run or a sweep: the journal, told as it grows, above a view of the present."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace

import typer

from clusterrun import api
from clusterrun.cli import figures, glance, output, run_table
from clusterrun.cli.displays import open_display
from clusterrun.cli.subject import Subject
from clusterrun.runs.narrative import cautions, describe, outcome
from clusterrun.runs.records import State
from clusterrun.runs.status import RunStatus

INTERRUPTED = 130
_EVENTS_RECALLED = 8


def announce(subject: Subject, *, wait: bool, as_json: bool) -> None:
    if not as_json:
        print(_started(subject), flush=True)
    if wait:
        wait_for(subject, as_json=as_json, owns=True)
    else:
        print(subject.as_json() if as_json else f"Follow it with `clusterrun status {subject.name} --watch`.")


def wait_for(subject: Subject, *, as_json: bool, owns: bool = False) -> None:
    """Ctrl-C ends a local run that this command started, as it would end the program. Any other run goes on."""
    told = [_since_submission(run) if owns else len(run.events) for run in subject.runs]
    subject = _follow(subject, told, cancel if owns and subject.runs[0].local else _detach, as_json=as_json)
    if as_json:
        print(subject.as_json())
    else:
        print(subject.as_text(in_full=True) if subject.is_group else ending(subject.runs[0]))
    raise typer.Exit(0 if all(run.state is State.COMPLETED for run in subject.runs) else 1)


def watch(subject: Subject, *, as_json: bool) -> Subject:
    """Returns the runs as they ended."""
    told = [len(run.events) if subject.is_group or run.state.final else _recalled(run) for run in subject.runs]
    return _follow(subject, told, _detach, as_json=as_json)


def cancel(subject: Subject) -> None:
    subject = subject.refreshed()
    live = [run for run in subject.runs if not run.state.final]
    if not live:
        states = run_table.tally(subject.runs) if subject.is_group else subject.runs[0].state
        print(f"{subject.name} has already ended: {states}.")
        return
    share = f"{figures.count(len(live), 'run')} of " * subject.is_group
    print(f"Cancelling {share}{subject.name}.", flush=True)
    for before, after in zip(live, api.cancel_all(live), strict=True):
        for event in after.events[len(before.events) :]:
            if event["event"] == "rescue":
                print(output.wrap(event["text"], f"{after.id}: " * subject.is_group))
        print(ending(after))


def ending(run: RunStatus) -> str:
    lines = [output.paint(outcome(run.id, run.state), output.STATE_COLOURS[run.state])]
    lines += map(output.wrap, cautions(run))
    if (attempt := glance.fatal_attempt(run)) and attempt.diagnosis and attempt.diagnosis.traceback:
        lines.insert(0, output.plain(attempt.diagnosis.traceback))
    if run.state is State.FAILED:
        lines.append(f"For the whole story: clusterrun explain {run.id}")
    return "\n".join(lines)


def _follow(subject: Subject, told: list[int], on_interrupt: Callable[[Subject], None], *, as_json: bool) -> Subject:
    """`told` is how many of each run's events are not to be printed."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        try:
            return _narrate(subject, told)
        except KeyboardInterrupt:
            on_interrupt(subject)
            raise typer.Exit(INTERRUPTED) from None


def _narrate(subject: Subject, told: list[int]) -> Subject:
    runs = subject.runs
    with open_display(is_group=subject.is_group) as display:
        for runs in api.follow_all(subject.runs):
            for index, run in enumerate(runs):
                for event in run.events[told[index] :]:
                    if text := describe(event):
                        label = f"{run.id}: " * subject.is_group
                        display.say(output.wrap(label + text, f"{output.clock(event['time'])}  "))
                told[index] = len(run.events)
            if not all(run.state.final for run in runs):
                display.update(runs)
    return replace(subject, runs=runs)


def _since_submission(run: RunStatus) -> int:
    return max((n + 1 for n, event in enumerate(run.events) if event["event"] == "submitted"), default=0)


def _recalled(run: RunStatus) -> int:
    return [0, *(n for n, event in enumerate(run.events) if describe(event))][-_EVENTS_RECALLED:][0]


def _started(subject: Subject) -> str:
    def where(run: RunStatus) -> str:
        return "on this machine" if run.local else f"as SLURM job {run.slurm_job_id}"

    if not subject.is_group:
        return f"Started {subject.name} {where(subject.runs[0])}, in {subject.runs[0].run_dir}"
    lines = [f"  {run.id} {where(run)}: {output.one_line(' '.join(run.variant))}" for run in subject.runs]
    return "\n".join([f"Started the sweep {subject.name}, with {figures.count(len(lines), 'run')}:", *lines])


def _detach(subject: Subject) -> None:
    text = "The runs go on. To end" if subject.is_group else "The run goes on. To end"
    whom = "one" if subject.name is None else "them" if subject.is_group else "it"
    print(f"\n{text} {whom}: clusterrun cancel {subject.name or 'RUN'}", file=sys.stderr)
