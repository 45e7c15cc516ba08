"""`report`: one HTML file, with no script in it and nothing to fetch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jinja2

from clusterrun.cli import formatting, output
from clusterrun.cli.report.charts import Chart, Point, chart, time_ticks
from clusterrun.cli.views import summary
from clusterrun.cli.views.advice import advice_for
from clusterrun.cli.views.log_files import culprit, rank_log, start_of_last_lines
from clusterrun.cli.views.stack_groups import StackGroup, group_by_stack, marked_frames
from clusterrun.cli.views.time_use import time_use
from clusterrun.probe.durations import format_duration
from clusterrun.records.attempt import Attempt
from clusterrun.records.decisions import Action
from clusterrun.records.phase import Phase
from clusterrun.rules.diagnosis.tracebacks import shorten
from clusterrun.rules.memory_growth import describe_growth
from clusterrun.rules.ranks import name_ranks
from clusterrun.runs.journal.event_text import describe
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import cautions
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import judged_heartbeats, last_heartbeats
from clusterrun.runs.live.progress import Progress, read_history
from clusterrun.runs.live.timing import PARTS
from clusterrun.runs.provenance import read_provenance

_MOST_RANKS = 64
_MOST_GROUPS = 8
_MOST_METRICS = 5
_TRACEBACK_LINES = 60
_LOG_LINES = 40
_LOG_BYTES = 20_000
_STEPS_IN_A_POINT = 3
_MEMORY_CHARTS = {
    "memory_bytes": "Memory of the largest rank",
    "children_bytes": "Memory of a rank's loader workers",
    "gpu_memory_bytes": "GPU memory",
}


@dataclass(frozen=True)
class _Story:
    """An attempt, as the page tells it."""

    attempt: Attempt
    steps: int
    seconds: float
    kind: str  # which sets its colour
    left: float  # on the timeline, in percent
    width: float
    lost: float  # percent of its own width
    stacks: Sequence[StackGroup]
    growth: Sequence[str]
    start: str
    shrink: str
    advice: str
    log: str


@dataclass(frozen=True)
class _PhaseBar:
    """A start of `before` or `after`, on the timeline."""

    name: str
    kind: str
    left: float
    width: float


def render_report(run: RunStatus) -> str:
    folder = RunDir(run.run_dir)
    now = time.time()
    end = max([run.ended_at or now, *(attempt.ended_at or 0 for attempt in run.attempts)])
    elapsed = max(end - run.created_at, 1e-3)
    histories = [read_history(folder.attempt(attempt.number)) for attempt in run.attempts]
    lengths = [
        max([run.seconds_of(attempt), *(point.seconds for point in history)])
        for attempt, history in zip(run.attempts, histories, strict=True)
    ]
    starts = [0.0, *itertools.accumulate(lengths)]
    span = sum(lengths) or 1.0
    recoveries = [attempt for attempt in run.attempts if attempt.action not in (None, Action.STOP)]
    use = time_use(run)
    ranks = last_heartbeats(folder.attempt(use.attempt or len(run.attempts)))
    late = use.straggler.ranks if use.straggler else ()
    stories = [_story(run, attempt, end, elapsed) for attempt in run.attempts]
    page = _environment().get_template("report.html.j2")
    return page.render(
        run=run,
        made=now,
        elapsed=elapsed,
        step=summary.step(run),
        batch_of=summary.batch_of,
        cautions=cautions(run),
        seconds_used=sum(map(run.seconds_of, run.attempts)),
        seconds_lost=sum(attempt.outcome.lost_seconds for attempt in run.attempts),
        recoveries=recoveries,
        what_happened=summary.what_happened(run),
        last_fault=next((story for story in reversed(stories) if story.kind == "failed"), None),
        stories=stories,
        phase_bars=[_phase_bar(run, phase, end, elapsed) for phase in run.phases],
        timeline_ticks=_ticks(elapsed),
        charts=[each for each in _charts(histories, starts, span) if each],
        chart_ticks=_ticks(span),
        marks=[(100 * starts[attempt.number] / span, attempt) for attempt in recoveries],
        use=use,
        parts=PARTS,
        ranks=sorted(sorted(ranks, key=lambda rank: rank.rank not in late)[:_MOST_RANKS], key=lambda rank: rank.rank),
        rank_count=len(ranks),
        events=[(event.time, text) for event in run.history if (text := describe(event))],
        provenance=read_provenance(folder),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("clusterrun.cli", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=format_duration,
        moment=lambda moment: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment)),
        plain=output.plain,
        marked_stack=lambda stack: "\n".join(marked_frames(stack)),
        marked_traceback=lambda traceback: shorten(traceback, _TRACEBACK_LINES, mark=True),
        ranks=name_ranks,
        short=formatting.short,
        size=formatting.size,
        step_time=formatting.step_time,
        percent=lambda value: f"{value:.2f}%",
    )
    return environment


def _ticks(span: float) -> list[tuple[float, str]]:
    return [(100 * tick / span, format_duration(tick)) for tick in time_ticks(span)]


def _phase_bar(run: RunStatus, phase: Phase, end: float, elapsed: float) -> _PhaseBar:
    return _PhaseBar(
        phase.name,
        kind="failed" if phase.failure else "completed" if phase.completed else "running",
        left=100 * max(0, phase.started_at - run.created_at) / elapsed,
        width=100 * ((phase.ended_at or end) - phase.started_at) / elapsed,
    )


def _story(run: RunStatus, attempt: Attempt, end: float, elapsed: float) -> _Story:
    diagnosis = attempt.diagnosis
    seconds = run.seconds_of(attempt)
    troubled = summary.troubled(attempt)
    judged = judged_heartbeats(RunDir(run.run_dir).attempt(attempt.number)) if diagnosis and diagnosis.hung else []
    return _Story(
        attempt,
        run.steps_of(attempt),
        seconds,
        kind="failed" if troubled else "cancelled" if diagnosis else "completed" if attempt.ended_at else "running",
        left=100 * max(0, attempt.started_at - run.created_at) / elapsed,
        width=100 * max(0, (attempt.ended_at or end) - attempt.started_at) / elapsed,
        lost=100 * min(1, attempt.outcome.lost_seconds / seconds) if seconds else 0,
        stacks=group_by_stack(judged, diagnosis.culprit_ranks if diagnosis else ())[:_MOST_GROUPS],
        growth=[describe_growth(each) for each in summary.unmentioned_growth(attempt)],
        start=summary.start(attempt),
        shrink=summary.shrink(run, attempt),
        advice=advice_for(run, attempt),
        log=_end_of_log(run, attempt) if troubled or attempt is run.attempts[-1] else "",
    )


def _end_of_log(run: RunStatus, attempt: Attempt) -> str:
    path = rank_log(run, attempt, culprit(attempt))
    with contextlib.suppress(OSError), path.open("rb") as log:
        log.seek(max(start_of_last_lines(path, _LOG_LINES), path.stat().st_size - _LOG_BYTES))
        lines = log.read(_LOG_BYTES).decode(errors="replace").split("\n")
        # A progress bar is shown as a terminal would have left it.
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines).rstrip()
    return ""


def _charts(histories: Sequence[Sequence[Progress]], starts: Sequence[float], span: float) -> Iterator[Chart | None]:
    def lines(points: Callable[[Sequence[Progress]], Iterator[Point]]) -> list[list[Point]]:
        return [[(start + x, y) for x, y in points(each)] for each, start in zip(histories, starts, strict=False)]

    def mebibytes(name: str) -> list[list[Point]]:
        return lines(lambda history: ((p.seconds, getattr(p, name) / 2**20) for p in history if getattr(p, name)))

    yield chart("Step time", lines(_step_times), span, formatting.step_time, from_zero=True)
    names = dict.fromkeys(name for history in histories for point in history for name in point.metrics)
    for name in sorted(names, key=lambda name: "loss" not in name.lower())[:_MOST_METRICS]:
        yield chart(
            name, lines(functools.partial(_new_values, name)), span, lambda value: f"{value:.4g}", from_zero=False
        )
    for name, title in _MEMORY_CHARTS.items():
        yield chart(title, mebibytes(name), span, lambda value: f"{value:,.0f} MiB", from_zero=True)


def _new_values(name: str, history: Sequence[Progress]) -> Iterator[Point]:
    """The history repeats the last value, also through a hang, where there is no new one."""
    last = None
    for point in history:
        if isinstance(value := point.metrics.get(name), int | float) and value != last:
            yield point.seconds, value
        last = value


def _step_times(history: Sequence[Progress]) -> Iterator[Point]:
    """In milliseconds, each over a few steps: the history is taken by the clock, not at their ends."""
    start = None
    for before, point in itertools.pairwise([Progress(0, 0), *history]):
        if point.steps > before.steps:
            if start and point.steps - start.steps >= _STEPS_IN_A_POINT:
                yield point.seconds, 1000 * (point.seconds - start.seconds) / (point.steps - start.steps)
                start = point
            start = start or point
