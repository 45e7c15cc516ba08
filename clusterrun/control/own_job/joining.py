"""Gives the user's own job its run: a new one, or the one that an earlier start of the script left."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterrun.backends.slurm.own_job import OwnJob
from clusterrun.control import preparing, resuming, starting
from clusterrun.control.lookup import read_status
from clusterrun.control.own_job import choosing, memory
from clusterrun.control.reconcile import current_statuses
from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import lost_its_allocation
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan
from clusterrun.spec.plan import Plan

_MOST_RECALLED = 50  # of the runs with one fingerprint, as a script may have been submitted thousands of times


@dataclass(frozen=True)
class Joined:
    run: RunStatus  # final where there is nothing left to do
    is_new: bool
    warnings: tuple[str, ...] = ()


def join(own: OwnJob, plan: Plan, run_dir: Path | None, overrides: Sequence[str]) -> Joined:
    """Afterwards the journal names this job as the run's, so that a supervisor can claim it. Raises BadInput."""
    fingerprint = memory.fingerprint_of(plan, own)
    variables = memory.variables_of(plan)
    choice = _in_folder(run_dir) if run_dir else _recall(own, fingerprint, variables)
    if choice.run:
        joined = _go_on(Journal(RunDir(choice.run.run_dir)), own, plan, choice.changed_variables)
    else:
        submission = preparing.prepare(plan, run_dir, overrides)
        starting.start(submission, functools.partial(_journal_the_job, own))
        warnings = (*submission.warnings, *filter(None, [choice.remark]))
        joined = Joined(Journal(submission.run).status(), is_new=True, warnings=warnings)
    memory.remember(memory.Start(str(joined.run.run_dir), own.restarts, fingerprint, variables), own)
    return joined


def _in_folder(run_dir: Path) -> choosing.Choice:
    run = RunDir(run_dir.expanduser().resolve())
    return choosing.Choice(current_statuses([run])[0] if run.journal.exists() else None)


def _recall(own: OwnJob, fingerprint: str, variables: dict[str, str]) -> choosing.Choice:
    starts = memory.starts_in_job(own) if own.restarts else []
    statuses = _by_folder(map(read_status, _folders(starts)))
    choice = choosing.after_a_requeue(starts, statuses, own.restarts, fingerprint, variables)
    if choice.run:
        return choice
    alike = memory.starts_like(fingerprint)[-_MOST_RECALLED:]
    # With the queue's word: a job that SLURM ended may have left its run without a last entry.
    return choosing.in_a_new_job(alike, _by_folder(current_statuses(_folders(alike))), variables)


def _folders(starts: Iterable[memory.Start]) -> list[RunDir]:
    folders = dict.fromkeys(RunDir(Path(start.run_dir)) for start in starts)
    return [run for run in folders if run.journal.exists()]


def _by_folder(statuses: Iterable[RunStatus]) -> dict[str, RunStatus]:
    return {str(each.run_dir): each for each in statuses if each.state is not State.UNKNOWN}


def _go_on(journal: Journal, own: OwnJob, plan: Plan, changed_variables: Sequence[str]) -> Joined:
    with journal.locked():
        status = journal.status()
        changes = list(_changes(read_plan(journal.run), plan))
        other_values = [f"another ${name}" for name in changed_variables]
        is_requeued = status.job_id == own.id and own.restarts > 0
        warnings: tuple[str, ...] = ()
        if status.state is State.COMPLETED:
            if changes and not is_requeued:
                raise BadInput(f"{status.run_dir} holds a completed run of another job. Choose another --run-dir.")
        elif status.state.final and is_requeued and not lost_its_allocation(status):
            pass  # nobody has asked for it again: SLURM has only restarted the script
        elif status.state.final:
            warnings = resuming.resume_with(journal, plan, changes, functools.partial(_journal_the_job, own))
        elif is_requeued and not (status.life.holder and status.life.holder.restarts == own.restarts):
            warnings = _take_up_after_requeue(journal, status, plan, [*changes, *other_values])
        else:
            raise BadInput(f"{status.id} is {status.state} already, in {status.run_dir}. Choose another --run-dir.")
        return Joined(journal.status(), is_new=False, warnings=warnings)


def _take_up_after_requeue(journal: Journal, status: RunStatus, plan: Plan, changes: Sequence[str]) -> tuple[str, ...]:
    """The script's word holds, as it would without clusterrun: a path or an address in it may be this allocation's."""
    old = read_plan(journal.run).job
    if (old.world_size, old.batch) != (plan.job.world_size, plan.job.batch):
        raise BadInput(
            f"The batch or the number of ranks is not what {status.id} had before the job was requeued.\n"
            f"To change the experiment, start `clusterrun run` in a new job with --run-dir {status.run_dir}"
        )
    starting.store(journal.run, plan, preparing.render(plan, status.id, status.run_dir))
    if not changes:
        return ()
    shown = " ".join(preparing.without_secrets(changes))
    text = f"The job changed when its script was requeued. From attempt {len(status.attempts) + 1} on it has {shown}"
    journal.append(events.JobChanged(text))
    return (text,)


def _changes(old: Plan, new: Plan) -> Iterator[str]:
    """What differs between two jobs, in the form of overrides. Where a job waits and for how long does not count."""
    before, now = (dict(_flat(plan.source)) for plan in (old, new))
    for key in dict.fromkeys([*now, *before]):
        if before.get(key) != now.get(key) and key not in ("resources.partition", "resources.time"):
            yield f"{key}={now.get(key, 'null')}"


def _flat(section: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _journal_the_job(own: OwnJob, journal: Journal) -> None:
    journal.append(events.Submitting(own.cluster))
    journal.append(events.Submitted(own.id, own.workdir))
