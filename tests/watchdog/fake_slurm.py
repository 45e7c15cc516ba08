"""SLURM and the workers, played in this process on a virtual clock, around the real supervisor and the real journal.

A test can step in at every *point*: before and after each call to SLURM, before and after each write to the journal,
and at each sleep. There it may fail the call, kill the supervisor, or do what users and SLURM do to a job.
"""

import contextlib
import os
import time
from dataclasses import dataclass, field

from clusterrun import api
from clusterrun.backends.base import AllocationState, QueuedJob
from clusterrun.backends.errors import Refused
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.node_check import REPORT_MARK
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.heartbeats import write_heartbeats
from clusterrun.runs.live.orders import read_orders
from clusterrun.runs.logs import logged_ending
from clusterrun.runs.plans import read_plan
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.owned_journal import OwnedJournal
from clusterrun.watchdog.restarter import MOST_DEATHS_IN_A_ROW
from clusterrun.watchdog.supervisor import Supervisor

NODES = ("n1", "n2")
LIMIT_SECONDS = 12
KILL_WAIT_SECONDS = 5
STEPS_TO_A_FAULT = 3


class SupervisorKilled(BaseException):
    pass


class JobKilled(BaseException):
    """With the restarter, as by SLURM's SIGKILL or a node's death."""


@dataclass
class Job:
    id: str
    exclude: tuple = ()
    state: str = "PENDING"
    restarts: int = 0
    ending: Cause | None = None
    ends_at: float = 0.0
    kill_at: float = float("inf")
    workers: list = field(default_factory=list)

    @property
    def live(self):
        return self.state in ("PENDING", "RUNNING", "COMPLETING")


class FakeWorkers:
    """One rank, which makes a step at each tick and then meets its fate."""

    def __init__(self, world, folder, node, fate):
        self.world, self.folder, self.fate = world, folder, fate
        self.rank = Heartbeat(0, 0, node, activity=Activity.FORWARD, pid=1, position=world.saved_step)

    @property
    def alive(self):
        return not self.rank.ended

    def tick(self):
        rank, orders = self.rank, read_orders(self.folder.orders)
        rank.tick += 1
        rank.roll_call = orders.roll_call
        if orders.end or rank.terminated:
            self.exit(-15)
        elif rank.steps < STEPS_TO_A_FAULT or self.fate == "run on":
            rank.started = True
            rank.steps = rank.progress = rank.steps + 1
            rank.position += 1
            if self.world.advances:
                self.world.saved_step = rank.position
        elif self.fate != "hang":
            if self.fate == "broken GPU":
                self.folder.log(0).write_text("RuntimeError: CUDA error: uncorrectable ECC error encountered\n")
            self.exit({"finish": 0, "kill": -9, "broken GPU": 1}[self.fate])
        write_heartbeats(self.folder.heartbeat(0), [rank])

    def exit(self, code):
        self.rank.exit_code, self.rank.ended, self.rank.activity = code, True, Activity.EXITED

    def poll(self):
        return None if self.alive else 0

    def kill(self):
        self.exit(-9)


class Ended:
    def __init__(self, status):
        self.status = status

    def poll(self):
        return self.status

    def kill(self):
        pass


class FakeQueue:
    def __init__(self, world):
        self.world = world

    def submit(self, run, env, *, after=None, exclude=()):
        with self.world.call("sbatch"):
            job = Job(str(len(self.world.jobs) + 1), tuple(exclude))
            self.world.refuse_without_a_node(exclude)
            self.world.jobs.append(job)
        return job.id

    def job(self, job_id, run):
        return next((job for job in self.jobs_of(run) if job.id == job_id), None)

    def jobs_of(self, run):
        with self.world.call("squeue"):
            return [QueuedJob(job.id, job.state) for job in self.world.jobs]

    def cancel(self, job_id):
        with self.world.call("scancel"):
            self.world.scancel(self.world.jobs[int(job_id) - 1])

    def why_ended(self, job_id, run, log_offset):
        return logged_ending(run.job_log(job_id), log_offset)


class FakeAllocation:
    kills_after_sigterm = True

    def __init__(self, world, job, restarts, node):
        self.world, self.job = world, job
        self.job_id, self.restarts, self.nodes = job.id, restarts, (node,)
        self.log = world.run.job_log(job.id)

    def state(self):
        job = self.job
        with self.world.call("squeue"):
            left = job.ends_at - self.world.now
            return AllocationState(
                job.state == "RUNNING", left, LIMIT_SECONDS, job.ending, job.restarts > self.restarts
            )

    def why_ended(self, log_offset):
        return logged_ending(self.log, log_offset)

    def failed_nodes(self):
        with self.world.call("sinfo"):
            return ()

    def master_address(self, pattern):
        return self.nodes[0]

    def start_on_each_node(self, argv, env, workdir, log):
        """Only the check of the nodes comes here."""
        (node,) = self.nodes
        words = ["begins health_check", "failed health_check"] if node in self.world.unhealthy else ["passed"]
        log.write_text("".join(f"0: {REPORT_MARK} {node} {each}\n" for each in words))
        return Ended(0)

    def start_workers(self, attempt):
        world = self.world
        if self.job.state != "RUNNING":
            attempt.workers_log.write_text("srun: error: Job/step already completing or completed\n")
            return Ended(1)
        assert not any(workers.alive for workers in world.workers), "two attempts are alive"
        workers = FakeWorkers(world, attempt, self.nodes[0], next(world.fates))
        world.workers.append(workers)
        self.job.workers.append(workers)
        return workers

    def left_running(self, log):
        return next((workers for workers in self.job.workers if workers.folder.workers_log == log), Ended(0))

    def requeue(self):
        with self.world.call("requeue"):
            self.world.requeue(self.job)

    def exclude(self, nodes, env):
        with self.world.call("exclude"):
            self.world.refuse_without_a_node(nodes)
            self.job.exclude = tuple(nodes)

    def cancel(self):
        FakeQueue(self.world).cancel(self.job_id)


class World:
    def __init__(self, monkeypatch, job_file, run_dir, fates, *, advances=True, step_in=lambda world, point: None):
        self.now = 0.0
        self.unhealthy = set()
        self.fates, self.advances, self.saved_step = iter(fates), advances, 0
        self.jobs, self.workers, self.points = [], [], []
        self.run = RunDir(run_dir)
        self.running, self.watch = None, None
        self._step_in, self._stepping_in = lambda world, point: None, False
        self._patch(monkeypatch)
        api.submit(job_file, run_dir=run_dir)
        self._step_in = step_in

    def status(self):
        return Journal(self.run).status()

    def play(self):
        """Run the jobs one after another, until none waits."""
        for _ in range(100):
            self.point("between jobs")
            job = next((job for job in self.jobs if job.state == "PENDING"), None)
            if job is None:
                self._step_in = lambda world, point: None
                return api.status(self.run.path)
            self._run_job(job)
        raise AssertionError("the run never ends")

    # What SLURM and people do

    def scancel(self, job, *, heard=True):
        """A node that is cut off from the controller gets no signal, and writes no line in the log."""
        if job is self.running:
            job.state, job.ending = "COMPLETING", Cause.CANCELLED
            if heard:
                self._signal(job, "")
        elif job.live:
            job.state = "CANCELLED"

    def requeue(self, job, why="DUE TO JOB REQUEUE "):
        job.restarts += 1
        job.state, job.ending = "COMPLETING", Cause.REQUEUED
        self._signal(job, why)

    def lose_node(self):
        """The supervisor is gone, the job is requeued, and the workers run on."""
        self.running.workers = []
        self.running.restarts += 1
        self.running.ending = Cause.REQUEUED
        raise JobKilled

    def refuse_without_a_node(self, excluded):
        if set(excluded) >= set(NODES):
            raise Refused("Requested node configuration is not available")

    # Points

    def point(self, name):
        if not self._stepping_in:
            self.points.append(name)
            self._stepping_in = True
            try:
                self._step_in(self, name)
            finally:
                self._stepping_in = False

    @contextlib.contextmanager
    def call(self, name):
        self.point(f"before {name}")
        yield
        self.point(f"after {name}")

    def _run_job(self, job):
        job.state, job.ending, job.workers = "RUNNING", None, []
        job.ends_at, job.kill_at = self.now + LIMIT_SECONDS, float("inf")
        self.run.job_log(job.id).touch()
        allocation = FakeAllocation(self, job, job.restarts, next(node for node in NODES if node not in job.exclude))
        self.running, exit_status = job, 1
        with contextlib.suppress(JobKilled):
            for _ in range(MOST_DEATHS_IN_A_ROW):
                with contextlib.suppress(SupervisorKilled):
                    exit_status = self._supervise(allocation)
                    break
                if self.watch.signalled:
                    break
        self.running = self.watch = None
        for workers in job.workers:
            workers.kill()
        states = {Cause.REQUEUED: "PENDING", Cause.CANCELLED: "CANCELLED", Cause.TIME_LIMIT: "TIMEOUT"}
        job.state = states.get(job.ending, "FAILED" if exit_status else "COMPLETED")

    def _supervise(self, allocation):
        plan, journal = read_plan(self.run), OwnedJournal(self.run, allocation)
        self.watch = AllocationWatch(allocation, journal, plan.job)
        return Supervisor(plan, journal, self.watch).run()

    def _signal(self, job, why):
        with self.run.job_log(job.id).open("a") as log:
            log.write(f"slurmstepd: error: *** JOB {job.id} ON n1 CANCELLED AT 2026-01-01T00:00:00 {why}***\n")
        self.watch.on_signal()
        job.kill_at = min(job.kill_at, self.now + KILL_WAIT_SECONDS)
        for workers in job.workers:
            workers.rank.terminated = workers.alive

    def _sleep(self, seconds):
        self.now += max(seconds, 0.25)  # coarse, for fewer passes
        for workers in self.workers:
            if workers.alive:
                workers.tick()
        if (job := self.running) and not self._stepping_in:
            if self.now >= job.ends_at and job.ending is None:
                job.state, job.ending = "COMPLETING", Cause.TIME_LIMIT
                self._signal(job, "DUE TO TIME LIMIT ")
            if self.now >= job.kill_at:
                raise JobKilled
        self.point("sleep")

    def _patch(self, monkeypatch):
        def append(journal, event):
            with self.call(f"writing {event.kind}"):
                return real_append(journal, event)

        monkeypatch.setattr(time, "sleep", self._sleep)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(os, "fsync", lambda _: None)
        monkeypatch.setattr(Journal, "append", append)
        monkeypatch.setattr("clusterrun.backends.submission.SlurmQueue", lambda cluster: FakeQueue(self))
        monkeypatch.setattr("clusterrun.control.starting.slurm_is_installed", lambda: True)
        monkeypatch.setattr("clusterrun.control.starting.record_provenance", lambda *_: None)
        monkeypatch.setattr("clusterrun.watchdog.attempt.ending.sweep", lambda *_, **__: None)


real_append = Journal.append
