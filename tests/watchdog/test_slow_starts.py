"""An allocation whose start is held up by no fault of its nodes: an outage, a suspension, or its own size."""

import itertools
import socket
import time
from types import SimpleNamespace

import pytest
import yaml

from clusterrun.backends.errors import Unreachable
from clusterrun.control import gate
from clusterrun.records import events
from clusterrun.records.node_check import REPORT_MARK
from clusterrun.records.state import State
from clusterrun.rules.lifecycle import MOST_FRUITLESS_ALLOCATIONS
from clusterrun.runs.journal.store import Journal
from clusterrun.watchdog import node_checking
from tests.watchdog.fake_slurm import LIMIT_SECONDS, Ended, FakeAllocation, World

NO_CONTROLLER = "srun: error: Unable to confirm allocation for job 1: Unable to contact slurm controller"
BEGUN = f"0: {REPORT_MARK} n1 begins storage\n"


@pytest.fixture
def make_world(tmp_path, monkeypatch):
    def make(**options):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump({"command": "train"}))
        return World(monkeypatch, tmp_path / "job.yaml", tmp_path / "run", itertools.repeat("finish"), **options)

    return make


class Endless(Ended):
    def __init__(self):
        super().__init__(None)

    def kill(self):
        self.status = -9


def hold_up_the_check(monkeypatch, output, allocations):
    start = FakeAllocation.start_on_each_node

    def held_up(allocation, argv, env, workdir, log):
        if allocation.restarts >= allocations:
            return start(allocation, argv, env, workdir, log)
        log.write_text(output)
        return Endless()

    monkeypatch.setattr(FakeAllocation, "start_on_each_node", held_up)


def notes(status):
    return " ".join(event.text for event in status.history if isinstance(event, events.Note))


def test_a_run_whose_time_ran_out_before_srun_answered_gets_a_new_allocation(make_world, monkeypatch):
    hold_up_the_check(monkeypatch, NO_CONTROLLER, allocations=1)
    world = make_world()
    status = world.play()
    assert (status.state, status.excluded_nodes, world.jobs[0].restarts) == (State.COMPLETED, [], 1)
    assert "ran out before any node had answered to srun" in notes(status)


@pytest.mark.parametrize(("output", "seen"), [(NO_CONTROLLER, NO_CONTROLLER), (BEGUN, "with n1 at `storage`")])
def test_it_stops_where_that_goes_on_and_says_what_it_saw(make_world, monkeypatch, output, seen):
    hold_up_the_check(monkeypatch, output, allocations=100)
    world = make_world()
    status = world.play()
    assert (status.state, status.excluded_nodes) == (State.FAILED, [])
    assert seen in status.reason and world.jobs[0].restarts + 1 == MOST_FRUITLESS_ALLOCATIONS


def test_an_allocation_that_went_on_waiting_for_the_controller_is_not_taken_for_too_short(make_world):
    def step_in(world, point):
        if point == "before squeue" and world.running and world.now == 0:
            world.now += LIMIT_SECONDS - 2

    status = make_world(step_in=step_in).play()
    assert status.state is State.COMPLETED
    assert "10s of the allocation went on waiting for SLURM's controller" in notes(status)


def test_time_in_which_the_supervisor_stood_still_counts_against_no_node(tmp_path, monkeypatch):
    (tmp_path / "log").write_text(BEGUN)
    hours = []
    monkeypatch.setattr(time, "monotonic", lambda: 3600 * len(hours))
    monkeypatch.setattr(time, "sleep", hours.append)
    tasks = SimpleNamespace(poll=lambda: 0 if len(hours) == 3 else None)
    node_checking._await(tasks, tmp_path / "log", SimpleNamespace(interruption=lambda: None), 300)
    assert tasks.poll() == 0


def test_more_nodes_can_connect_than_the_kernel_keeps_waiting(monkeypatch):
    monkeypatch.setattr(socket, "SOMAXCONN", 128)
    with node_checking._listening() as port:
        for _ in range(200):
            socket.create_connection(("127.0.0.1", port), 30).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port), 30)


@pytest.mark.parametrize("when", ["before sbatch", "after sbatch"])
def test_the_gate_sits_out_an_outage_and_submits_one_job(make_world, when):
    failures = iter(range(4))

    def step_in(world, point):
        if when in world.points[start:] and point.endswith(("sbatch", "squeue")) and next(failures, None) is not None:
            raise Unreachable("Unable to contact slurm controller")

    world = make_world(step_in=step_in)
    start = len(world.points)
    assert gate._queue_behind(SimpleNamespace(slurm_job_id="77"), Journal(world.run)) == "2"
    assert (len(world.jobs), world.status().job_ids, next(failures, None)) == (2, ["1", "2"], None)
