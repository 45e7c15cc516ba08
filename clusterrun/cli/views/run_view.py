"""`status RUN`, and the panel that the live views keep up to date."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from clusterrun.cli import formatting, output
from clusterrun.cli.views import summary
from clusterrun.cli.views.rank_view import rank_table, ranks_as_json
from clusterrun.cli.views.time_use import time_use
from clusterrun.records.attempt import Attempt
from clusterrun.records.phase import PhaseName
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import cautions
from clusterrun.runs.layout import RunDir
from clusterrun.runs.provenance import read_provenance

_MOST_ATTEMPTS = 6


def details(run: RunStatus) -> str:
    use = time_use(run)
    blocks = [
        [_headline(run), *_facts(run), *_cautions(run)],
        [*_phases(run, PhaseName.BEFORE), *_attempts(run), *_phases(run, PhaseName.AFTER)],
        rank_table(run),
        [*use.table(), *(output.paint(output.wrap(text), "yellow") for text in use.findings())],
    ]
    if run.state is State.FAILED or len(run.attempts) > 1:
        blocks.append([f"For the whole story: clusterrun explain {run.id}"])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def panel(run: RunStatus) -> str:
    progress = output.wrap(summary.progress_line(run))
    return "\n".join([_headline(run), progress, *_cautions(run), *rank_table(run)])


def as_json(run: RunStatus) -> dict[str, Any]:
    """The status, and what is too costly to gather for every run of a list."""
    provenance = read_provenance(RunDir(run.run_dir))
    kept = ("host", "job_file", "workdir", "git_commit", "git_dirty", "versions", "image", "image_digest")
    origin = provenance and {name: getattr(provenance, name) for name in kept}
    return run.as_json() | {"ranks": ranks_as_json(run), "timing": time_use(run).as_json(), "provenance": origin}


def _headline(run: RunStatus) -> str:
    facts = [f"attempt {len(run.attempts)}"] if run.open_attempt else []
    facts += [f"batch {batch}"] if (batch := summary.batch_of(run)) else []
    facts += [f"SLURM job {run.slurm_job_id}"] if run.slurm_job_id else []
    state = output.paint(run.state.value, output.STATE_COLOURS[run.state])
    return ", ".join([f"{output.paint(output.one_line(run.id), 'bold')}: {state}", *facts])


def _cautions(run: RunStatus) -> list[str]:
    return [output.paint(output.wrap(text), "yellow") for text in cautions(run)]


def _facts(run: RunStatus) -> Iterator[str]:
    rows = {}
    if run.ended_at is None:
        trouble = f"; {run.reason}" if run.reason and run.state is State.RUNNING and run.life.is_supervised else ""
        rows["Now"] = summary.progress_line(run) + trouble
    else:
        rows["Ended"] = f"{formatting.rough(time.time() - run.ended_at)} ago{_last_step(run)}"
        rows["Reason"] = run.reason if run.state is State.FAILED else ""
        rows["Figures"] = ", ".join(formatting.metrics(run.progress.metrics)) if run.progress else ""
    if run.gpu_hours:
        rows["Used"] = (
            f"{formatting.short(run.gpu_hours)} GPU-hours, of which {formatting.short(run.gpu_hours_lost)} lost"
        )
    rows["Sweep"] = run.sweep or ""
    rows["Changes"] = " ".join([*run.overrides, *run.variant])
    if (provenance := read_provenance(RunDir(run.run_dir))) and provenance.git_commit:
        rows["Commit"] = provenance.git_commit[:12] + (", with uncommitted changes" if provenance.git_dirty else "")
    rows["Image"] = provenance.image if provenance else ""
    rows["Folder"] = str(run.run_dir)
    return (output.wrap(text, f"  {label:<9}") for label, text in rows.items() if text)


def _last_step(run: RunStatus) -> str:
    if not (run.step and run.progress):
        return ""
    if run.progress.position is None and len(run.attempts) > 1:  # each attempt has counted its steps from 0
        return f", at step {run.step} of attempt {len(run.attempts)}"
    return f", at step {run.step}"


def _phases(run: RunStatus, name: PhaseName) -> list[str]:
    return [output.wrap(text, rest="  ") for text in summary.phases(run, name)]


def _attempts(run: RunStatus) -> Iterator[str]:
    if hidden := len(run.attempts[:-_MOST_ATTEMPTS]):
        yield f"{formatting.count(hidden, 'earlier attempt')}: see `clusterrun report {run.id}`."
    for attempt in run.attempts[-_MOST_ATTEMPTS:]:
        yield output.wrap(_attempt(run, attempt), f"Attempt {attempt.number}: ", "  ")


def _attempt(run: RunStatus, attempt: Attempt) -> str:
    text = f"{formatting.count(run.steps_of(attempt), 'step')} in {formatting.rough(run.seconds_of(attempt))}"
    text += f" at batch {batch}" if (batch := summary.batch_of(run, attempt)) else ""
    if attempt.diagnosis is None:
        return f"{text}; completed." if attempt.ended_at else f"{text}, so far."
    action = f"; {attempt.action}" if attempt.action else ""
    return f"{text}; {attempt.diagnosis.summary} ({attempt.cause}{action})."
