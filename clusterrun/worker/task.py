"""The worker: the submitit task on each rank, which starts the program, reports on it, and ends it.

It turns about ten times a second. In each turn it reaps the program's processes, has the observer make heartbeats
when one is due, hands them to the node's link to shared storage, and carries out the supervisor's orders. It decides
nothing itself.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import time
from pathlib import Path

import psutil
import submitit

from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.layout import AttemptDir
from clusterrun.runs.live.orders import Orders, read_launch
from clusterrun.worker import cgroup, tree
from clusterrun.worker.environment import program_argv, program_environment
from clusterrun.worker.node import Node
from clusterrun.worker.observer import Observer
from clusterrun.worker.program import Program
from clusterrun.worker.scratch import Scratch, sweep

_TURN_SECONDS = 0.1
# A recovery waits for several turns in a row. In a large job, quick ones would flood the storage with reads.
_QUICK_TURN_SECONDS = 0.02
_QUICK_TURN_SECONDS_PER_NODE = 0.002
_SUSPENDED_AFTER_SECONDS = 1
_HURRIED_AFTER_ROLL_CALL_SECONDS = 2


def run_task(attempt_dir: str) -> None:
    _Task(AttemptDir(Path(attempt_dir)), submitit.JobEnvironment().global_rank).run()


class _Task:
    def __init__(self, attempt: AttemptDir, number: int) -> None:
        self.launch = launch = read_launch(attempt.launch)
        node_name = launch.nodes[number // launch.tasks_per_node]
        self.state = Heartbeat(rank=number, task=number, node=node_name, cpus=_cpus())
        self.orders = Orders()
        job_pid = launch.job_pid or launch.supervisor_pid
        self.local_job = psutil.Process(job_pid) if job_pid else None
        self.old_oom_kills = cgroup.oom_kills()
        self.take_over_signals()
        if launch.attempt > 1:
            sweep(launch.run_key, up_to_attempt=launch.attempt - 1)
        self.scratch = scratch = Scratch(launch, number)
        self.node = Node(attempt, launch, number, scratch.path)
        env = program_environment(launch, number, os.environ, channel=scratch.channel, probe=scratch.probe_boot)
        self.observer = Observer(scratch.channel, env)
        log = os.open(attempt.log(number), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self.program: Program
        if launch.container:
            from clusterrun.worker.container.ranks import start_rank  # other jobs' workers start sooner without it

            self.program = start_rank(launch, number, os.environ, log, scratch.channel, scratch.probe_boot)
        else:
            self.program = Program(log, scratch.channel)
            self.program.start(program_argv(launch, number), env, launch.workdir)

    def take_over_signals(self) -> None:
        def on_terminate(*_: object) -> None:
            self.state.terminated = True

        def on_continue(*_: object) -> None:
            self.state.suspensions += 1

        signal.signal(signal.SIGTERM, on_terminate)
        signal.signal(signal.SIGCONT, on_continue)
        # submitit would requeue the job on SIGUSR2, and only the supervisor may. A handler, unlike SIG_IGN, is not
        # passed on to the program.
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        # So that the program's exit ends a sleep.
        self.signals, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        try:
            self.watch()
        finally:
            self.program.end(grace_seconds=0)
            while not self.program.ended:
                self.program.poll()
                time.sleep(_TURN_SECONDS / 10)
            self.state.ended = True
            self.state.survivors = self.program.survivors
            if self.scratch.usable():
                self.report(urgent=True)
                shutil.rmtree(self.scratch.channel, ignore_errors=True)
                self.node.leave()

    def watch(self) -> None:
        report_at = called_until = 0.0
        told = None
        while True:
            self.program.is_signalled = self.state.terminated
            self.program.poll()
            if self.program.ended:
                return
            if not self.scratch.usable():  # to the supervisor that is "unknown", and the program trains on
                self.sleep()
                continue
            news = (self.program.exit_code, self.state.terminated, self.orders)
            if news != told or time.monotonic() >= report_at:
                if self.orders.roll_call != self.state.roll_call:  # an inspection comes with one
                    called_until = time.monotonic() + _HURRIED_AFTER_ROLL_CALL_SECONDS
                # While an order is being carried out, the supervisor is waiting to hear of it.
                hurried = bool(self.orders.rescue or self.orders.checkpoint or time.monotonic() < called_until)
                report_at = time.monotonic() + min(self.launch.heartbeat_seconds, 0.25 if hurried else 60)
                self.obey()
                self.report(urgent=news != told or hurried)
                told = news
            self.orders = self.node.exchange()
            if self.orders == news[2]:
                self.sleep()

    def obey(self) -> None:
        orders = self.orders
        self.observer.relay(orders, self.state.task, stop=orders.checkpoint or self.state.terminated)
        if orders.end_children:
            self.observer.end_children_of_exiting()
        if orders.end or (self.local_job and not tree.is_alive(self.local_job)):
            self.program.end(orders.grace_seconds)

    def report(self, *, urgent: bool) -> None:
        state = self.state
        state.tick += 1
        state.roll_call = self.orders.roll_call
        state.exit_code = self.program.exit_code
        if urgent:
            state.host_oom_kills = cgroup.oom_kills() - self.old_oom_kills
        self.node.report(self.observer.observe(state, self.program.log_size), urgent=urgent)

    def sleep(self) -> None:
        began = time.monotonic()
        quick = max(_QUICK_TURN_SECONDS, _QUICK_TURN_SECONDS_PER_NODE * len(self.launch.nodes))
        if select.select([self.signals], [], [], min(quick, _TURN_SECONDS) if self.node.alert else _TURN_SECONDS)[0]:
            os.read(self.signals, 4096)
        # A frozen cgroup or a sleeping laptop sends no SIGCONT.
        self.state.suspensions += time.monotonic() - began > _SUSPENDED_AFTER_SECONDS


def _cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
