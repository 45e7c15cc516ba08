"""The real supervisor, reading real heartbeat files that simulated workers write, for up to 16,384 ranks."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.results import Figure, ratio
from clusterrun import api
from clusterrun.backends.local.allocation import LocalAllocation
from clusterrun.backends.local.queue import JOB_VARIABLE
from clusterrun.probe.stacks.activity import GRADIENT_SYNC, Activity
from clusterrun.records import events
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.layout import AttemptDir
from clusterrun.runs.live.heartbeats import write_heartbeats
from clusterrun.runs.live.orders import Orders, read_orders
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.attempt.launching import launch_for
from clusterrun.watchdog.attempt.watching import LiveAttempt
from clusterrun.watchdog.attempt.workers import collect_garbage_seldom
from clusterrun.watchdog.owned_journal import OwnedJournal

NODES, RANKS_A_NODE = 2048, 8
CULPRIT = 77
STACK = "\n".join(f"/opt/env/lib/python3.11/site-packages/torch/nn/modules/layer.py:{n} in forward" for n in range(8))
COMPLAINT = (
    'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    loss.backward()\n'
    "RuntimeError: Connection closed by peer\n"
)


class SimulatedWorkers:
    """They take their turn whenever the supervisor rests, and time what it does in between."""

    def __init__(self, folder: AttemptDir, nodes: int, healthy_turns: int, fault: Cause) -> None:
        self._folder, self._nodes, self._healthy_turns, self._fault = folder, nodes, healthy_turns, fault
        self._turn = 0
        self._woke_at = time.perf_counter()
        self.passes: list[float] = []

    def end_pass(self) -> None:
        self.passes.append(time.perf_counter() - self._woke_at)

    def take_turn(self, _seconds: float) -> None:
        self.end_pass()
        self._turn += 1
        roll_call = (read_orders(self._folder.orders) or Orders()).roll_call
        for node in range(self._nodes):
            ranks = range(node * RANKS_A_NODE, (node + 1) * RANKS_A_NODE)
            write_heartbeats(self._folder.heartbeat(node), [self._heartbeat(rank, roll_call) for rank in ranks])
        if self._turn == self._healthy_turns + 1:
            for rank in range(self._nodes * RANKS_A_NODE):
                complains = self._fault is Cause.KILLED and rank != CULPRIT
                self._folder.log(rank).write_text("step 100, loss 0.25\n" + COMPLAINT * complains)
        self._woke_at = time.perf_counter()

    def poll(self) -> None:
        return None

    def kill(self) -> None:
        pass

    def _heartbeat(self, rank: int, roll_call: int) -> Heartbeat:
        steps = 1000 + min(self._turn, self._healthy_turns)
        counters = ("progress", "steps", "position", "backwards_begun", "batches", "collectives", "passes")
        figures = ("new_stacks", "log_mark", "data_ms", "compute_ms", "sync_ms", "other_ms", "cpus", "loader_workers")
        healthy = Heartbeat(
            rank,
            rank,
            f"node-{rank // RANKS_A_NODE}",
            self._turn,
            roll_call,
            Activity.FORWARD,
            pid=10_000 + rank,
            started=True,
            cooperates=True,
            accumulates=True,
            total_position=10**6,
            memory_bytes=2**33,
            gpu_memory_bytes=2**36,
            metrics={"loss": 0.25},
            **dict.fromkeys(counters, steps),
            **dict.fromkeys(figures, 8),
        )
        if self._turn <= self._healthy_turns:
            return healthy
        if self._fault is Cause.KILLED:
            return replace(healthy, activity=Activity.EXITED, ended=True, exit_code=-9 if rank == CULPRIT else 1)
        waiting = {} if rank == CULPRIT else {"activity": Activity.BACKWARD, "call": GRADIENT_SYNC}
        return replace(healthy, stack=STACK, **waiting)


def supervise(folder: Path, nodes: int, healthy_turns: int, fault: Cause) -> tuple[list[float], float]:
    """The seconds of each healthy pass, and of the longest after the fault."""
    folder.mkdir()
    (folder / "job.yaml").write_text("command: train\nwatchdog: {step_timeout: 1s}\n")
    resources = {"resources.nodes": nodes, "resources.tasks_per_node": RANKS_A_NODE}
    submission = api.prepare(folder / "job.yaml", resources, local=True, run_dir=folder)
    run, plan, batch = submission.run, submission.plan, Batch(None, 1)
    os.environ[JOB_VARIABLE] = "simulated"
    allocation = LocalAllocation(run, nodes, RANKS_A_NODE)
    journal = OwnedJournal(run, allocation)
    for event in (
        events.Created(submission.id, "scale", local=True, gpus=0, batch=batch),
        events.Submitting(None),
        events.Submitted(allocation.job_id),
        events.Allocated(allocation.job_id, restarts=0, log_offset=0),
        events.AttemptStarted(1, batch, allocation.nodes, checkpoint=""),
    ):
        journal.store.append(event)
    nodes = allocation.nodes
    launch = launch_for(
        plan, run, run_id="scale", attempt=1, batch=batch, nodes=nodes, address="", port=0, checkpoint=None
    )

    run.attempt(1).create()
    workers = SimulatedWorkers(run.attempt(1), nodes, healthy_turns, fault)
    attempt = LiveAttempt(plan, journal, AllocationWatch(allocation, journal, plan.job), launch, workers)
    attempt.workers.rest = workers.take_turn
    with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as undo:
        undo.callback(gc.set_threshold, *gc.get_threshold())
        collect_garbage_seldom()  # as the supervisor's process does
        diagnosis = attempt.watch()
    workers.end_pass()
    if not diagnosis or (diagnosis.cause, diagnosis.culprit_ranks) != (fault, (CULPRIT,)):
        raise RuntimeError(f"{fault} on rank {CULPRIT} was diagnosed as {diagnosis}")
    return workers.passes[1 : healthy_turns + 1], max(workers.passes[healthy_turns + 1 :])


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    tenth, note = NODES // 10, "simulated workers"
    small, _ = supervise(folder / "small", tenth, 3 * repeats, Cause.HANG)
    large, hang = supervise(folder / "hang", NODES, 2 * repeats, Cause.HANG)
    more, crash = supervise(folder / "crash", NODES, repeats, Cause.KILLED)
    large += more
    what = "One watchdog pass"
    for nodes, seconds in (tenth, small), (NODES, large):
        yield Figure(what, f"{nodes * RANKS_A_NODE:,} ranks, {nodes:,} nodes", seconds, "s", 1, note)
    yield ratio(what, "time a rank, large / small", [s / NODES for s in large], [s / tenth for s in small], None)
    for name, longest in ("a hang", hang), ("a crash", crash):
        yield Figure("The pass that diagnoses", f"{name}, {NODES * RANKS_A_NODE:,} ranks", [longest], "s", note=note)
