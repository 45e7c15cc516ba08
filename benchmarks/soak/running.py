"""Carries one plan out. It only reads the run's journal: no command of clusterrun's may help a recovery along."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.cluster import Cluster, running_cluster
from benchmarks.soak.faults import OUTSIDE
from benchmarks.soak.judging import Occurrence, Report, Seen, judge
from benchmarks.soak.leftovers import leftovers
from benchmarks.soak.plan import Plan
from benchmarks.soak.strikes import strike, supervisors_in
from benchmarks.soak.undisturbed import final_weights
from benchmarks.workspace import end_processes_in, submit
from clusterrun.records.state import State
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import add_progress

_POLL_SECONDS = 0.2
_LONGEST_SILENCE_SECONDS = 300  # of the journal


def carry_out(plan: Plan, parent: Path, undisturbed: list[float]) -> Report:
    """In a process of its own, since it changes the environment. The run's folder is kept only if it failed."""
    folder = parent / plan.name
    folder.mkdir()
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        # A run avoids the nodes that its owner's other runs have lost, so each has an owner of its own.
        stack.enter_context(mock.patch.dict(os.environ, CLUSTERRUN_HOME=str(folder / "home")))
        stack.callback(end_processes_in, folder)
        try:
            cluster = stack.enter_context(running_cluster()) if plan.slurm else None
            report = judge(plan, _run(plan, folder, cluster), undisturbed)
        except Exception:
            report = Report(plan, problems=[f"the soak itself failed: {traceback.format_exc()}"])
    report.seconds = time.monotonic() - began
    if report.problems:
        report.folder = folder
    else:
        shutil.rmtree(folder)
    return report


def _run(plan: Plan, folder: Path, cluster: Cluster | None) -> Seen:
    (folder / "plan.json").write_text(json.dumps(asdict(plan), indent=1))
    (folder / "occurred.jsonl").touch()
    training = plan.training
    job = plan.job | {"env": training.environment(staged=True)} | ({"launch": "self"} if training.ranks == 1 else {})
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        run = submit(folder, training.command, ranks=training.ranks, slurm=plan.slurm, **job)
    descriptors = _follow(plan, run, cluster)
    status = add_progress(Journal(run).status())
    return Seen(
        status,
        _occurrences(folder),
        weights=final_weights(folder) if status.state is State.COMPLETED else None,
        warnings=[str(each.message) for each in warned],
        leftovers=list(leftovers(run, cluster, descriptors)) if status.state.final else [],
    )


def _follow(plan: Plan, run: RunDir, cluster: Cluster | None) -> list[int]:
    """Brings on the faults from outside, until the run ends. Returns the supervisor's descriptors in each attempt."""
    folder, journal = run.path.parent, Journal(run)
    descriptors: dict[int, int] = {}
    struck = 0
    status, give_up_at = journal.status(), time.monotonic() + _LONGEST_SILENCE_SECONDS
    while not status.state.final:
        if journal.changed():
            status, give_up_at = journal.status(), time.monotonic() + _LONGEST_SILENCE_SECONDS
        elif time.monotonic() > give_up_at:
            break
        if plan.faults and status.open_attempt and status.open_attempt.number not in descriptors:
            descriptors[status.open_attempt.number] = _count_descriptors(folder)
        for occurrence in _occurrences(folder)[struck:] if plan.faults else ():
            struck += 1
            fault = plan.faults[occurrence.number]
            if fault.place == OUTSIDE:
                strike(fault, occurrence.pid, run, journal.status().attempts[occurrence.attempt - 1], cluster)
        time.sleep(_POLL_SECONDS)
    return [count for count in descriptors.values() if count]


def _count_descriptors(folder: Path) -> int:
    """The least of several counts, as files are opened and closed all the time. 0 if there is no supervisor."""
    counts = []
    with contextlib.suppress(psutil.Error):
        for supervisor in supervisors_in(folder) * 20:
            counts.append(supervisor.num_fds())
            time.sleep(0.05)
    return min(counts, default=0)


def _occurrences(folder: Path) -> list[Occurrence]:
    whole_lines = (folder / "occurred.jsonl").read_text().split("\n")[:-1]
    return [Occurrence(**json.loads(line)) for line in whole_lines]
