"""What `stage`, `before` and `after` share: the environment of their bash lines, and the wait for their end."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path

from clusterrun.backends.base import Tasks
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.logs import read_log
from clusterrun.spec.plan import Plan
from clusterrun.spec.shell.placeholders import fill_text
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt.workers import Clock
from clusterrun.watchdog.idle_lines import IdleLines
from clusterrun.watchdog.owned_journal import RunLost

_POLL_SECONDS = 0.2
_END_SECONDS = 90
_LINES_OF_EVIDENCE = 5


def placeholders(plan: Plan, status: RunStatus) -> dict[str, str]:
    """Those that have a value outside an attempt."""
    return {"run_id": status.id} | plan.job.vars | {"run_dir": str(status.run_dir)}


def environment(plan: Plan, status: RunStatus) -> dict[str, str]:
    values = placeholders(plan, status)
    of_the_job = {name: fill_text(value, values) for name, value in (plan.site.env | plan.job.env).items()}
    return {**os.environ, **of_the_job, "CLUSTERRUN_RUN_DIR": str(status.run_dir), "CLUSTERRUN_RUN_ID": status.id}


def await_end(
    key: str, tasks: Tasks, log: Path, watch: AllocationWatch, idle: IdleLines, *, busy_timeout: float = math.inf
) -> Diagnosis | None:
    """Why the lines under the job's `key` did not reach their end. None if they did."""
    try:
        obstacle = _await(key, tasks, watch, idle, busy_timeout)
    except RunLost:
        tasks.kill()
        raise
    if obstacle:
        tasks.kill()
        return obstacle
    if not (exit_code := tasks.poll()):
        return None

    ended = watch.interruption(workers_signalled=exit_code > 128)  # as preemption's grace period does
    ended = ended or watch.schedulers_word(watch.ask_scheduler())
    if ended and ended.cause is not Cause.KILLED:
        return ended
    last_lines = read_log(log, Signatures()).last_lines.splitlines()[-_LINES_OF_EVIDENCE:]
    article = "an" if key == "after" else "a"
    summary = f"{article} `{key}` line failed with status {exit_code}{':' if last_lines else ''}"
    return Diagnosis(Cause.ERROR, summary, evidence=tuple(last_lines))


def end(tasks: Tasks) -> None:
    """Kills them, and waits until they have gone."""
    tasks.kill()
    give_up = time.monotonic() + _END_SECONDS
    while tasks.poll() is None and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)


def _await(key: str, tasks: Tasks, watch: AllocationWatch, idle: IdleLines, seconds: float) -> Diagnosis | None:
    """Why the tasks can't be waited for any longer; None once they have ended."""
    clock = Clock()
    give_up = clock.now() + seconds
    while tasks.poll() is None:
        if obstacle := watch.interruption() or idle.obstacle():
            return obstacle
        if clock.now() > give_up:
            return Diagnosis(Cause.ERROR, f"`{key}` took longer than watchdog.busy_timeout")
        time.sleep(_POLL_SECONDS)
    return None
