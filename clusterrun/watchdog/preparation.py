"""What is done once in each allocation, before its first attempt."""

from __future__ import annotations

import os
import time

from clusterrun.backends.base import Tasks
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.logs import read_log
from clusterrun.spec.plan import Plan
from clusterrun.spec.shell.placeholders import fill_text
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt import launching
from clusterrun.watchdog.attempt.workers import Workers
from clusterrun.watchdog.owned_journal import RunLost

_STRAGGLER_SILENCE_SECONDS = 3
_STRAGGLER_SECONDS = 90
_POLL_SECONDS = 0.2


def fence_stragglers(status: RunStatus, watch: AllocationWatch) -> None:
    """End the last attempt's processes, which run on where SLURM has lost their node. Waits until they fall silent."""
    if not status.attempts:
        return
    last = status.attempts[-1]
    workers = Workers(RunDir(status.run_dir).attempt(last.number), last.nodes, tasks_per_node=1)
    workers.order(end=True)
    give_up = workers.clock.now() + _STRAGGLER_SECONDS

    def live_ticks() -> dict[int, int]:
        return {rank.task: rank.tick for rank in workers.ranks if not rank.ended and not rank.worker_lost}

    workers.poll()
    while (before := live_ticks()) and workers.clock.now() < give_up and not watch.signalled:
        if not workers.wait_until(lambda: live_ticks() != before, _STRAGGLER_SILENCE_SECONDS):
            return


def stage(plan: Plan, status: RunStatus, watch: AllocationWatch) -> Diagnosis | None:
    """Run the job's `stage` lines on each node. Returns what keeps the attempt from starting, if anything."""
    job = plan.job
    if not job.stage:
        return None
    folder = RunDir(status.run_dir).attempt(len(status.attempts) + 1)
    folder.create()
    if folder.stage_log.exists():  # the last supervisor may have died while they ran
        _end(watch.allocation.left_running(folder.stage_log))
    values = job.vars | {"run_dir": str(status.run_dir)}
    env = {name: fill_text(value, values) for name, value in (plan.site.env | job.env).items()}
    tasks = watch.allocation.start_on_each_node(
        ["bash", "-e", "-c", "\n".join(job.stage)],
        {**os.environ, **env, "CLUSTERRUN_RUN_DIR": str(status.run_dir)},
        str(launching.workdir(job)),
        folder.stage_log,
    )
    try:
        obstacle = _await(tasks, watch, job.watchdog.busy_timeout)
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
    last_lines = read_log(folder.stage_log, Signatures()).last_lines.splitlines()[-5:]
    return Diagnosis(Cause.ERROR, f"a `stage` line failed with status {exit_code}:", evidence=tuple(last_lines))


def _await(tasks: Tasks, watch: AllocationWatch, seconds: float) -> Diagnosis | None:
    """Why the tasks can't be waited for any longer; None once they have ended."""
    give_up = time.monotonic() + seconds
    while tasks.poll() is None:
        if obstacle := watch.interruption():
            return obstacle
        if time.monotonic() > give_up:
            return Diagnosis(Cause.ERROR, "`stage` took longer than watchdog.busy_timeout")
        time.sleep(_POLL_SECONDS)
    return None


def _end(tasks: Tasks) -> None:
    tasks.kill()
    give_up = time.monotonic() + _STRAGGLER_SECONDS
    while tasks.poll() is None and time.monotonic() < give_up:
        time.sleep(_POLL_SECONDS)
