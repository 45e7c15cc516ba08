"""The supervisor's process: its signals, its side threads, and what becomes of an error of its own."""

from __future__ import annotations

import signal
import sys
import traceback

from clusterrun.backends.base import Allocation
from clusterrun.backends.errors import SchedulerError
from clusterrun.backends.local.allocation import LocalAllocation
from clusterrun.backends.own_commands import restore_commands
from clusterrun.backends.slurm.allocation import SlurmAllocation
from clusterrun.backends.slurm.step_gpus import gpus_of_a_node, gpus_of_ranks
from clusterrun.errors import BadInput
from clusterrun.notify.sender import NotificationSender
from clusterrun.rules.diagnosis.slurm_log import OWN_LINE
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.supervisor_heartbeat import start_beating
from clusterrun.runs.plans import read_plan
from clusterrun.spec.plan import Plan
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt.workers import collect_garbage_seldom
from clusterrun.watchdog.code_watch import CodeWatch
from clusterrun.watchdog.owned_journal import OwnedJournal
from clusterrun.watchdog.restarter import TRY_AGAIN
from clusterrun.watchdog.supervisor import Supervisor
from clusterrun.watchdog.usage_recorder import start_recording


def main(run: RunDir) -> int:
    """The exit status. After an error the restarter tries again, since storage and the scheduler may come back."""
    try:
        return _supervise(run)
    except (OSError, SchedulerError, BadInput) as error:
        if isinstance(error, FileNotFoundError) and not run.journal.exists():
            print(f"{OWN_LINE}The run's folder, {run.path}, is gone. Nothing more can be recorded.", file=sys.stderr)
            return 1
        print(f"The supervisor can't go on: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return TRY_AGAIN


def _supervise(run: RunDir) -> int:
    collect_garbage_seldom()
    plan = read_plan(run)
    run = RunDir(run.path, Journal(run).status().id)  # `resume.glob` may hold the id
    restore_commands(run)
    allocation = _allocation(run, plan)
    journal = OwnedJournal(run, allocation)
    watch = AllocationWatch(allocation, journal, plan.job)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, watch.on_signal)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):  # from a `signal` directive, or a logout
        signal.signal(number, lambda *_: None)

    sender = NotificationSender(run, plan.job, takes_over=True)
    code_watch = CodeWatch(journal)
    journal.listeners += [sender.hear, code_watch.hear]
    if usage := start_recording(plan.site, run, watch):
        journal.listeners.append(usage.hear)
    start_beating(run)
    try:
        return Supervisor(plan, journal, watch).run()
    finally:
        if usage:
            usage.close()
        code_watch.close()
        sender.close()


def _allocation(run: RunDir, plan: Plan) -> Allocation:
    if plan.local:
        return LocalAllocation(run, plan.job.resources.nodes, plan.job.tasks_per_node)
    return SlurmAllocation(run, plan.job.tasks_per_node, plan.site.srun_args, gpus_of_ranks(plan), gpus_of_a_node(plan))
