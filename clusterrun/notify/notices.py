"""Which of a run's events are worth a notification, and in what words. Pure."""

from __future__ import annotations

from dataclasses import dataclass

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.decisions import Retry
from clusterrun.records.state import State
from clusterrun.rules import lifecycle
from clusterrun.runs.journal.event_text import describe
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import cautions, state_sentence


@dataclass(frozen=True)
class Notice:
    time: float  # of its event, which also tells it from every other notice
    kinds: tuple[str, ...]  # the words of `notify.on` that ask for it, the most telling first
    state: State
    title: str
    text: str


def notices(run: RunStatus, *, recovers: bool) -> list[Notice]:
    """Since the run was last resumed. `recovers` is false under `recovery.via: none`, where a hang ends nothing."""
    found: list[Notice] = []
    for event in lifecycle.standing(run.history):
        match event:
            case events.Resumed():
                found.clear()
            case events.AttemptEnded(diagnosis=Diagnosis() as diagnosis) if isinstance(event.decision, Retry):
                title = f"{run.id} is recovering: {diagnosis.cause}"
                text = _text(run, _finding(event.number, diagnosis), describe(event))
                found.append(Notice(event.time, ("recovery",), State.RUNNING, title, text))
            case events.Diagnosed() if event.diagnosis.hung and not recovers:
                text = _text(run, describe(event), "It is left running, as recovery.via is none.")
                found.append(Notice(event.time, ("failure",), State.RUNNING, f"{run.id} is hung", text))
            case events.StartJudged() if event.start.started_over:
                found.append(Notice(event.time, ("recovery",), State.RUNNING, f"{run.id} has started over", _text(run)))
            case events.Diverged():
                text = _text(run, "It is not stopped for that, as recovery.on_nan is report or recovery.via is none.")
                found.append(Notice(event.time, ("failure",), State.RUNNING, f"{run.id} has diverged", text))
    if run.ended_at is not None:
        found.append(_ending(run, run.ended_at))
    return found


def _ending(run: RunStatus, time: float) -> Notice:
    title = state_sentence(run.id, run.state).removesuffix(".")
    count = "It had 1 attempt." if len(run.attempts) == 1 else f"It had {len(run.attempts)} attempts."
    if run.state is not State.FAILED:
        return Notice(time, ("end",), run.state, title, _text(run, f"{title}.", count))
    last = run.attempts[-1] if run.attempts and run.attempts[-1].ended_at == time else None
    finding = _finding(last.number, last.diagnosis) if last and last.diagnosis else None
    return Notice(time, ("failure", "end"), run.state, title, _text(run, f"{title}: {run.reason}", finding, count))


def _finding(attempt: int, diagnosis: Diagnosis) -> str:
    return f"Attempt {attempt}: {diagnosis.summary} ({diagnosis.cause})."


def _text(run: RunStatus, *lines: str | None) -> str:
    return "\n".join([*filter(None, lines), *cautions(run), f"More: clusterrun explain {run.id}"])
