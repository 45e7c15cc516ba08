"""The job's `stage` lines: once on each node of each allocation, before its first attempt."""

from __future__ import annotations

import os
import time

from clusterrun.records.attempt import Cause, Diagnosis
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.logs import read_log
from clusterrun.spec.shell.placeholders import fill_text
from clusterrun.watchdog import launching
from clusterrun.watchdog.tenure import Tenure


def stage(tenure: Tenure, status: RunStatus) -> Diagnosis | None:
    """What keeps the attempt from starting, if anything. It is a step of its own, so that ranks start together."""
    job, run = tenure.plan.job, tenure.journal.run
    if not job.stage:
        return None
    folder = run.attempt(len(status.attempts) + 1)
    folder.create()
    values = job.vars | {"run_dir": str(run.path)}
    env = {name: fill_text(value, values) for name, value in (tenure.plan.site.env | job.env).items()}
    step = tenure.allocation.start_on_each_node(
        ["bash", "-e", "-c", "\n".join(job.stage)],
        {**os.environ, **env, "CLUSTERRUN_RUN_DIR": str(run.path)},
        str(launching.workdir(job)),
        folder.stage_log,
    )
    give_up = time.monotonic() + job.watchdog.busy_timeout
    while (exit_code := step.poll()) is None:
        obstacle = tenure.interruption()
        if not obstacle and time.monotonic() > give_up:
            obstacle = Diagnosis(Cause.ERROR, "`stage` took longer than watchdog.busy_timeout")
        if obstacle:
            step.kill()
            return obstacle
        time.sleep(0.2)
    if not exit_code:
        return None
    last_lines = tuple(read_log(folder.stage_log, Signatures()).last_lines.splitlines()[-5:])
    ended = tenure.interruption(workers_signalled=exit_code > 128)  # as preemption's grace period does
    if ended and ended.cause is not Cause.KILLED:
        return ended
    return Diagnosis(Cause.ERROR, f"a `stage` line failed with status {exit_code}:", evidence=last_lines)
