"""`demo`: a staged hang and its recovery, with the program's output and the watchdog's side by side."""

from __future__ import annotations

import os
import sys
import time
from importlib import resources
from pathlib import Path

import typer

from clusterrun import api
from clusterrun.cli import output
from clusterrun.cli.commands import watching
from clusterrun.cli.commands.selection import Selection
from clusterrun.cli.views import explanation
from clusterrun.errors import BadInput
from clusterrun.optional_dependencies import full_install_command, has_torch, install_command
from clusterrun.records import events
from clusterrun.records.state import State
from clusterrun.runs import registry
from clusterrun.runs.journal.event_text import describe
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir

_INTRODUCTION = """\
Two ranks train a speech recogniser on strings of spoken digits, shortest first, on this machine's CPU.
What is staged: rank 1 has a real memory cap, which the batches outgrow partway through the epoch. It swallows the \
error and hangs without a word, as real programs do. The watchdog knows nothing of this, and runs with its defaults."""


def run(run_dir: Path | None) -> None:
    if not has_torch():
        raise BadInput(
            "The demo trains a model, and this installation of clusterrun has no torch.\n"
            "Install clusterrun in an environment of your own, and run the demo from there:\n"
            f"  {full_install_command('audio')}"
        )
    if command := install_command("audio"):
        raise BadInput(f"The demo needs the `audio` extra. Install what it lacks with:\n  {command}")
    print(output.wrap(_INTRODUCTION), end="\n\n", flush=True)
    # The job says `python`, and must get the one that has clusterrun and torchaudio.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    job_file = Path(str(resources.files("clusterrun.jobs") / "transducer" / "demo.yaml"))
    run_dir = run_dir or registry.home() / "demos" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    current = api.submit(job_file, local=True, run_dir=run_dir)
    narrator = _Narrator()
    try:
        for current in api.follow(current):  # noqa: B020
            narrator.catch_up(current)
    except KeyboardInterrupt:
        watching.cancel(Selection([current]))
        raise typer.Exit(watching.INTERRUPTED) from None
    print(f"\n$ clusterrun explain {current.id}\n{explanation.explain(current)}")
    print(f"\nThe logs and checkpoints are in {current.run_dir}")
    print(f"For charts: clusterrun report {current.id}")
    raise typer.Exit(0 if current.state is State.COMPLETED else 1)


class _Narrator:
    def __init__(self) -> None:
        self._events = self._attempt = 0
        self._read: dict[Path, int] = {}

    def catch_up(self, run: RunStatus) -> None:
        for event in run.history[self._events :]:
            self._program_lines(run)
            if isinstance(event, events.AttemptStarted):
                self._attempt = event.number
            if text := describe(event):
                print(output.paint(output.wrap(text, "clusterrun | ", "           | "), "bold"), flush=True)
        self._events = len(run.history)
        self._program_lines(run)

    def _program_lines(self, run: RunStatus) -> None:
        for log in sorted(RunDir(run.run_dir).attempt(self._attempt).logs.glob("*.log")):
            lines = log.read_text(errors="replace").split("\n")[:-1]
            for line in lines[self._read.get(log, 0) :]:
                if not line.startswith("clusterrun: "):  # those reach the journal too
                    print(output.wrap(line, f"{log.stem.replace('-', ' '):>10} | ", "           | "), flush=True)
            self._read[log] = len(lines)
