"""`python -m clusterrun.watchdog RUN_DIR`: the last line of every job's script."""

from __future__ import annotations

import sys
from pathlib import Path

from clusterrun.backends.base import Allocation
from clusterrun.backends.local.allocation import LocalAllocation
from clusterrun.backends.slurm.allocation import SlurmAllocation
from clusterrun.notify.sender import NotificationSender
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.supervisor_heartbeat import start_pulse
from clusterrun.runs.plans import read_plan
from clusterrun.watchdog.code_watch import CodeWatch
from clusterrun.watchdog.supervisor import Supervisor
from clusterrun.watchdog.tenure import Tenure
from clusterrun.watchdog.workers import collect_garbage_seldom


def main(run: RunDir) -> int:
    collect_garbage_seldom()
    plan = read_plan(run)
    allocation: Allocation
    if plan.local:
        allocation = LocalAllocation(plan.job.resources.nodes, plan.job.tasks_per_node)
    else:
        allocation = SlurmAllocation(plan.job.tasks_per_node, plan.site.srun_args)
    tenure = Tenure(Journal(run), plan, allocation)
    courier, code_watch = NotificationSender(run, plan.job, takes_over=True), CodeWatch(tenure)
    tenure.listeners += [courier.hear, code_watch.hear]
    start_pulse(run)
    try:
        return Supervisor(tenure).run()
    finally:
        code_watch.close()
        courier.close()


if __name__ == "__main__":
    sys.exit(main(RunDir(Path(sys.argv[1]))))
