"""The real supervisor in a fake allocation, disturbed at every point of its work."""

import contextlib
import errno
import itertools
import random
import shutil

import pytest
import yaml

from clusterrun import api
from clusterrun.backends.errors import Refused, Unreachable
from clusterrun.records import events
from clusterrun.records.causes import Cause
from clusterrun.records.state import State
from clusterrun.runs.journal.store import Busy, Journal
from tests.watchdog.fake_slurm import SupervisorKilled, World

STORIES = {  # `recovery.via`, what becomes of each attempt's program, and the causes and nodes of an undisturbed run
    "a relaunch": ("auto", ["kill", "finish"], "killed:n1 None:n1"),
    "a requeue": ("requeue", ["hang", "finish"], "hang:n1 None:n1"),
    "a resubmission": ("resubmit", ["kill", "finish"], "killed:n1 None:n1"),
    "a time limit": ("auto", ["run on", "finish"], "time_limit:n1 None:n1"),
    "a bad node, left by a new job": ("auto", ["broken GPU", "finish"], "hardware:n1 None:n2"),
    "a bad node, left by a requeue": ("requeue", ["broken GPU", "finish"], "hardware:n1 None:n2"),
    "the last node is given back": (
        "auto",
        ["broken GPU"] * 2 + ["finish"],
        "hardware:n1 hardware:n2 None:n1",
    ),
}
CALLS = ("sbatch", "squeue", "sinfo", "scancel", "requeue", "exclude")


@pytest.fixture
def make_world(tmp_path, monkeypatch):
    numbers = itertools.count()

    def make(via, fates, **options):
        job = {"command": "train", "batch": {"size": 64}, "watchdog": {"step_timeout": 1}, "recovery": {"via": via}}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        fates = itertools.chain(fates, itertools.repeat(fates[-1]))
        number = next(numbers)
        monkeypatch.setenv("CLUSTERRUN_HOME", str(tmp_path / f"home-{number}"))  # no world knows another's bad nodes
        return World(monkeypatch, tmp_path / "job.yaml", tmp_path / f"run-{number}", fates, **options)

    return make


def story(status):
    return " ".join(f"{attempt.cause}:{attempt.nodes[0]}" for attempt in status.attempts)


def raising_at(number, error):
    def step_in(world, _):
        if len(world.points) == number + 1:
            raise error

    return step_in


@pytest.mark.parametrize("name", STORIES)
def test_no_single_failed_call_changes_anything(make_world, name):
    """A call fails before SLURM has acted, or after, with its answer lost. Passing trouble may look like a refusal."""
    via, fates, expected = STORIES[name]
    undisturbed = make_world(via, fates)
    start = len(undisturbed.points)
    reference = undisturbed.play()
    assert (reference.state, story(reference)) == (State.COMPLETED, expected)
    calls = [(n, point) for n, point in enumerate(undisturbed.points) if n >= start and point.endswith(CALLS)]
    assert len(calls) >= 4
    for (number, point), error in itertools.product(calls, (Unreachable("Socket timed out"), Refused("Oops"))):
        world = make_world(via, fates, step_in=raising_at(number, error))
        status = world.play()
        found = (status.state, story(status), status.excluded_nodes, len(world.jobs))
        assert found == (State.COMPLETED, expected, reference.excluded_nodes, len(undisturbed.jobs)), (point, error)


@pytest.mark.parametrize("name", STORIES)
def test_an_outage_that_begins_at_any_call_is_sat_out(make_world, name):
    via, fates, expected = STORIES[name]
    undisturbed = make_world(via, fates)
    start = len(undisturbed.points)
    reference = undisturbed.play()
    for first in [n for n, point in enumerate(undisturbed.points) if n >= start and point.endswith(CALLS)]:
        failures = iter(range(4))

        def step_in(world, point, first=first, failures=failures):
            if len(world.points) > first and point.endswith(CALLS) and next(failures, None) is not None:
                raise Unreachable("Unable to contact slurm controller")

        status = make_world(via, fates, step_in=step_in).play()
        assert (status.state, status.excluded_nodes) == (State.COMPLETED, reference.excluded_nodes), first
        assert [a.cause for a in status.attempts] == [a.cause for a in reference.attempts], (first, expected)


@pytest.mark.parametrize("name", list(STORIES)[:-1])
def test_a_supervisor_killed_at_any_point_comes_back_and_the_run_completes(make_world, name):
    via, fates, _ = STORIES[name]
    undisturbed = make_world(via, fates)
    start = len(undisturbed.points)
    undisturbed.play()
    points = list(enumerate(undisturbed.points))[start:]
    # Of the sleeps in a row, the first and the last.
    chosen = [(n, p) for n, p in points if p != "between jobs" and set(undisturbed.points[n - 1 : n + 2]) != {"sleep"}]
    for number, point in chosen:
        world = make_world(via, fates, step_in=raising_at(number, SupervisorKilled()))
        status = world.play()
        assert status.state is State.COMPLETED, (number, point, status.reason)
        assert len(status.attempts) <= len(fates) + 1, (number, point)
        assert not any(workers.alive for workers in world.workers)


@pytest.mark.parametrize("via", ["auto", "requeue"])
def test_nothing_trains_on_a_node_that_fails_its_check_wherever_the_supervisor_is_killed(make_world, via):
    def play(**options):
        world = make_world(via, ["finish"], **options)
        world.unhealthy = {"n1"}
        start = len(world.points)
        return world.play(), range(start, len(world.points))

    undisturbed, points = play()
    assert (story(undisturbed), undisturbed.excluded_nodes) == ("None:n2", ["n1"])
    for number in points:
        with contextlib.suppress(SupervisorKilled):  # between two jobs there is none to kill
            status, _ = play(step_in=raising_at(number, SupervisorKilled()))
            assert status.state.final and all(attempt.nodes == ("n2",) for attempt in status.attempts), number


def test_a_program_that_finished_while_its_supervisor_was_dead_is_not_run_again(make_world):
    def step_in(world, point):
        if point == "before writing attempt_ended" and point not in world.points[:-1]:
            raise SupervisorKilled

    status = make_world("auto", ["finish"], step_in=step_in).play()
    assert (status.state, story(status)) == (State.COMPLETED, "None:n1")


def test_under_via_none_a_new_supervisor_leaves_the_program_running(make_world):
    def step_in(world, point):
        if point == "sleep" and point not in world.points[:-1]:
            raise SupervisorKilled

    status = make_world("none", ["finish"], step_in=step_in).play()
    assert (status.state, story(status), status.attempts[0].outcome.steps) == (State.COMPLETED, "None:n1", 3)


def test_a_second_refusal_of_every_route_ends_the_run_in_slurms_words(make_world):
    def step_in(_, point):
        if point in ("before requeue", "before sbatch"):
            raise Refused("Invalid account")

    status = make_world("requeue", ["kill"], step_in=step_in).play()
    assert status.state is State.FAILED
    assert "requeue: Invalid account resubmit: Invalid account" in status.reason


def at_the_fifth_sleep(deed):
    return lambda world, point: point == "sleep" and world.points.count("sleep") == 5 and deed(world)


def test_a_cancellation_is_not_lost_to_one_failed_read_of_the_journal(make_world, monkeypatch):
    errors, read = [], Journal.status

    def flaky(journal):
        if errors:
            raise errors.pop()
        return read(journal)

    def cancel(world):
        Journal(world.run).append(events.CancelRequested())
        errors.append(OSError(errno.ESTALE, "Stale file handle"))

    monkeypatch.setattr(Journal, "status", flaky)
    status = make_world("auto", ["run on"], step_in=at_the_fifth_sleep(cancel)).play()
    assert status.state is State.CANCELLED
    assert status.attempts[0].outcome.steps < 10


def test_cancel_leaves_a_run_alone_that_has_been_resumed_while_it_waited(make_world, monkeypatch):
    world = make_world("auto", ["finish"])
    monkeypatch.setattr(
        "clusterrun.control.cancelling._wait_for_the_supervisor", lambda run: (world.play(), api.resume(run.path))
    )
    assert api.cancel(world.run.path).state is State.PENDING


def test_a_setup_that_fails_after_a_requeue_is_no_cancellation_though_slurm_has_forgotten_the_job(make_world):
    def step_in(world, point):
        if point == "between jobs" and world.jobs[0].restarts:
            with world.run.job_log("1").open("a") as log:
                log.write("clusterrun: setup failed with status 127 at: module load cuda\nclusterrun: correct that\n")
            world.jobs.clear()

    status = make_world("requeue", ["kill"], step_in=step_in).play()
    assert status.state is State.FAILED
    assert "module load cuda" in status.reason


def test_a_run_without_its_folder_is_not_taken_for_deleted_while_slurm_is_away(make_world, monkeypatch):
    failures = iter(range(2))

    def step_in(_, point):
        if point == "before squeue" and next(failures, None) is not None:
            raise Unreachable("Socket timed out")

    monkeypatch.setattr("clusterrun.control.lookup.slurm_is_installed", lambda: True)
    world = make_world("auto", ["finish"], step_in=step_in)
    shutil.rmtree(world.run.path)
    (listed,) = api.statuses()
    assert "no answer" in listed.reason
    api.cancel(listed.id)
    assert (world.jobs[0].state, api.statuses()) == ("CANCELLED", [])


class Chaos:
    """Does one of the things below at random points, and notes each state that the run is seen in."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.left = self.random.randint(1, 5)
        self.rate = self.random.choice([0.02, 0.08, 0.3])
        self.done = []
        self.final = None
        self.attempts_when_cancelled = None

    def __call__(self, world, point):
        self.check_finality(world)
        if not self.left or self.random.random() > self.rate:
            return
        deeds = [self.look, self.scancel, self.cancel]
        if world.running:
            deeds += [self.kill_supervisor, self.kill_supervisor, self.look]
        if world.running and world.running.ending is None:
            deeds += [self.preempt, self.lose_node]
            if point == "sleep":
                deeds.append(self.scancel_unheard)
        if point.endswith(CALLS):
            deeds += [self.fail_the_call] * 3
        deed = self.random.choice(deeds)
        self.left -= 1
        self.done.append(f"{deed.__name__} {point}")
        deed(world)

    def check_finality(self, world):
        state = world.status().state
        assert self.final in (None, state), f"{self.final} became {state}"
        self.final = state if state.final else None

    def look(self, world):
        api.status(world.run.path)

    def scancel(self, world, *, heard=True):
        for job in [job for job in world.jobs if job.live]:
            world.scancel(job, heard=heard)
            self.note_cancellation(world)

    def scancel_unheard(self, world):
        self.scancel(world, heard=False)
        if self.random.random() < 0.5:  # SLURM gives the node up, and `status` finds the job cancelled
            world.running.state = "CANCELLED"
            self.look(world)

    def cancel(self, world):
        try:
            with Journal(world.run).locked(timeout=0):
                status = world.status()
        except Busy:
            return
        if not status.state.final:
            self.note_cancellation(world)
            if world.running:  # the command would now wait for the supervisor, which shares this thread
                Journal(world.run).append(events.CancelRequested())
            else:
                api.cancel(world.run.path)

    def note_cancellation(self, world):
        if self.attempts_when_cancelled is None and not world.status().state.final:
            self.attempts_when_cancelled = len(world.status().attempts)

    def kill_supervisor(self, _):
        raise SupervisorKilled

    def preempt(self, world):
        world.requeue(world.running, "DUE TO PREEMPTION ")

    def lose_node(self, world):
        world.lose_node()

    def fail_the_call(self, _):
        raise Unreachable("Socket timed out")


@pytest.mark.parametrize("seeds", [range(start, start + 60) for start in (0, 60, 120)], ids=str)
def test_any_order_of_events_keeps_the_invariants(make_world, seeds):
    """That no two attempts are alive at once is checked by the fake allocation, at each start."""
    states = set()
    for seed in seeds:
        chaos = Chaos(seed)
        advances = chaos.random.random() < 0.7
        faults = chaos.random.choices(["kill", "hang", "broken GPU", "run on"], [4, 2, 2, 1], k=2)
        fates = [*faults, "finish"] if advances else ["kill"]
        world = make_world(
            chaos.random.choice(["auto", "requeue", "resubmit"]), fates, advances=advances, step_in=chaos
        )
        status = world.play()
        chaos.check_finality(world)
        context = (seed, chaos.done, story(status), status.reason)
        states.add(status.state)

        assert not world.run.environment.exists(), context
        if chaos.attempts_when_cancelled is not None:
            # It may have been just too late for an attempt's start, or for the run's own end.
            late = status.attempts[chaos.attempts_when_cancelled :]
            assert len(late) <= 1, context
            assert status.state is State.CANCELLED or (status.state.final and not late), context
        elif advances:
            assert status.state is State.COMPLETED, context
        else:
            assert (status.state, "max_retries" in status.reason) == (State.FAILED, True), context
            counted = [attempt for attempt in status.attempts if attempt.cause not in (Cause.PREEMPTED, Cause.REQUEUED)]
            assert len(counted) <= 4 + sum(attempt.outcome.further for attempt in status.attempts[1:]) * 3, context
    assert states == {State.COMPLETED, State.FAILED, State.CANCELLED}
