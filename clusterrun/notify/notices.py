"""Which of a run's events are worth a notification, and in what words. Pure."""

from __future__ import annotations

from dataclasses import dataclass

from clusterrun.records.attempt import Action, State
from clusterrun.runs.journal.event_text import cautions, describe
from clusterrun.runs.journal.status import Event, RunStatus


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
    for event in run.events:
        if event["event"] == "resumed":
            found.clear()
        elif event["event"] == "attempt_ended" and event["decision"]["action"] not in (None, Action.STOP):
            title = f"{run.id} is recovering: {event['diagnosis']['cause']}"
            text = _text(run, _finding(event), describe(event))
            found.append(Notice(event["time"], ("recovery",), State.RUNNING, title, text))
        elif event["event"] == "diagnosed" and event["diagnosis"]["hung"] and not recovers:
            text = _text(run, describe(event), "It is left running, as recovery.via is none.")
            found.append(Notice(event["time"], ("failure",), State.RUNNING, f"{run.id} is hung", text))
    if run.ended_at is not None:
        found.append(_ending(run, run.ended_at))
    return found


def _ending(run: RunStatus, time: float) -> Notice:
    title = f"{run.id} {'was ' * (run.state is State.CANCELLED)}{run.state}"
    count = f"It had {len(run.attempts)} attempt{'s' * (len(run.attempts) != 1)}."
    if run.state is not State.FAILED:
        return Notice(time, ("end",), run.state, title, _text(run, f"{title}.", count))
    last = run.attempts[-1] if run.attempts and run.attempts[-1].ended_at == time else None
    finding = f"Attempt {last.number}: {last.diagnosis.summary} ({last.cause})." if last and last.diagnosis else None
    return Notice(time, ("failure", "end"), run.state, title, _text(run, f"{title}: {run.reason}", finding, count))


def _finding(event: Event) -> str:
    return f"Attempt {event['number']}: {event['diagnosis']['summary']} ({event['diagnosis']['cause']})."


def _text(run: RunStatus, *lines: str | None) -> str:
    return "\n".join([*filter(None, lines), *cautions(run), f"More: clusterrun explain {run.id}"])
