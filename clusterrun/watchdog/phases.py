"""Runs a job's `before` or `after` lines: once in the run, as one process on the allocation's first node.

Their only deadlines are the time limit and a site's `max_idle`. Nothing is known of what they run, and a decode may be
silent for hours.
"""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.phase import PhaseName
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import container_of
from clusterrun.spec.plan import Plan
from clusterrun.spec.shell.placeholders import command_argv
from clusterrun.watchdog import bash_lines
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt import launching
from clusterrun.watchdog.idle_lines import IdleLines
from clusterrun.watchdog.owned_journal import OwnedJournal
from clusterrun.worker.container import inside


def run_phase(name: PhaseName, plan: Plan, journal: OwnedJournal, watch: AllocationWatch) -> Diagnosis | None:
    """Returns what kept the lines from their end. None if they have completed, now or earlier, or there are none."""
    lines = plan.job.before if name is PhaseName.BEFORE else plan.job.after
    status = journal.status()
    if not lines or any(phase.name is name and phase.completed for phase in status.phases):
        return None
    allocation = watch.allocation
    if status.open_phase:  # the last supervisor died while it ran, and its exit status is lost
        bash_lines.end(allocation.left_running(journal.run.phase_log(status.open_phase)))

    argv, env = _command(lines, plan, journal.run, status)
    journal.record(events.PhaseStarted(name, allocation.nodes[0]))
    log = journal.run.phase_log(journal.status().phases[-1])
    began = time.monotonic()
    idle = IdleLines(name, journal.run, 1, plan.site.max_idle_seconds)
    tasks = allocation.start_on_first_node(idle.measured(argv), env, str(launching.workdir(plan.job)), log)
    obstacle = bash_lines.await_end(name, tasks, log, watch, idle)
    failure = obstacle.summary.removesuffix(":") if obstacle else ""
    journal.record(events.PhaseEnded(name, round(time.monotonic() - began, 3), failure))
    if obstacle and obstacle.cause is Cause.TIME_LIMIT:
        return replace(obstacle, summary=f"`{name}` did not end within the allocation's time limit")
    return obstacle


def _command(lines: tuple[str, ...], plan: Plan, run: RunDir, status: RunStatus) -> tuple[list[str], dict[str, str]]:
    """The arguments and the environment that run the lines, in the job's container if it has one."""
    values = bash_lines.placeholders(plan, status)
    if checkpoints := launching.checkpoints_of(plan.job, run, status.bad_checkpoints):
        values |= checkpoints[-1].placeholders()
    # With `exit` last, bash outlives the last program. So SIGTERM fails the phase, even if that program exits with 0.
    bash, *script = command_argv("\n".join([*lines, "exit"]), values)
    argv = [bash, "-e", *script]

    env = bash_lines.environment(plan, status)
    env.setdefault("PYTHONUNBUFFERED", "1")  # so that the log can be followed
    # As for the command: last, so that `python` means ours only where the user's environment has none.
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if container := container_of(plan.job):
        return inside(container, argv, env, workdir=str(launching.workdir(plan.job)), folders=[run.path])
    return argv, env
