"""What is done once in each allocation, before its first attempt."""

from __future__ import annotations

import math

from clusterrun.records.attempt import Diagnosis
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.spec.plan import Plan
from clusterrun.watchdog import bash_lines
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt import launching
from clusterrun.watchdog.attempt.workers import Workers
from clusterrun.watchdog.idle_lines import IdleLines

_STRAGGLER_SILENCE_SECONDS = 3
_STRAGGLER_SECONDS = 90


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
        bash_lines.end(watch.allocation.left_running(folder.stage_log))
    max_idle = plan.site.max_idle_seconds
    idle = IdleLines("stage", RunDir(status.run_dir), len(set(watch.allocation.nodes)), max_idle)
    # The site's cap on busy_timeout is for the time without a step. Copying data is work, however long it takes.
    busy_timeout = math.inf if job.watchdog.busy_timeout == max_idle else job.watchdog.busy_timeout
    tasks = watch.allocation.start_on_each_node(
        idle.measured(["bash", "-e", "-c", "\n".join(job.stage)]),
        bash_lines.environment(plan, status),
        str(launching.workdir(job)),
        folder.stage_log,
    )
    watch.staging = True
    obstacle = bash_lines.await_end("stage", tasks, folder.stage_log, watch, idle, busy_timeout=busy_timeout)
    watch.staging = False
    return obstacle
