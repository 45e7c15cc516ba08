import json
from pathlib import Path

import pytest

from clusterrun.cli.views.time_use import TimeUse
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.live import timing
from clusterrun.runs.live.progress import Progress


def ranks(*parts):
    """Each rank's data, compute and sync milliseconds in each of 100 steps."""
    return [
        Heartbeat(rank, rank, steps=100, data_ms=100 * data, compute_ms=100 * compute, sync_ms=100 * sync)
        for rank, (data, compute, sync) in enumerate(parts)
    ]


STRAGGLERS = {
    "ranks that keep level have none": (ranks((5, 40, 55), (5, 42, 53)), None),
    "a slow loader": (ranks((5, 40, 155), (105, 40, 55)), ((1,), "data")),
    "a slow device": (ranks((5, 40, 155), (5, 40, 155), (5, 140, 55)), ((2,), "compute")),
    "two of five": (ranks(*[(5, 40, 155)] * 3, *[(105, 40, 55)] * 2), ((3, 4), "data")),
    "one rank that is early is no straggler": (ranks((5, 40, 155), *[(105, 40, 55)] * 3), None),
    "a single rank waits for nobody": (ranks((500, 40, 55)), None),
    "too few samples say nothing": (ranks((0, 1, 20), (20, 1, 0)), None),
}


@pytest.mark.parametrize("case", STRAGGLERS)
def test_straggler(case):
    heartbeats, expected = STRAGGLERS[case]
    found = timing.find_straggler(timing.split_by_rank(heartbeats))
    assert (found and (found.ranks, found.part)) == expected


def test_the_least_sync_time_counts_as_computing():
    splits = timing.split_by_rank(ranks((5, 40, 155), (105, 40, 55)))
    assert splits == {0: timing.Split(5, 95, 100, 0), 1: timing.Split(105, 95, 0, 0)}


def test_a_data_wait_on_every_rank_is_pointed_out():
    (finding,) = TimeUse(1, timing.split_by_rank(ranks((100, 40, 60), (100, 40, 60)))).findings()
    assert finding.startswith("50% of each step goes on waiting for data")


def test_of_many_ranks_the_table_keeps_the_straggler():
    table = TimeUse(1, timing.split_by_rank(ranks(*[(5, 40, 155)] * 99, (105, 40, 55)))).table()
    assert [line.split()[0] for line in table] == ["RANK", "0", "1", "2", "99", "96"]


def history(*stretches):
    """Stretches of (seconds, data ms, compute ms) for each step, with a point every second. None is a pause."""
    points, steps, data, compute = [], 0.0, 0.0, 0.0
    for seconds, *parts in stretches:
        for _ in range(seconds):
            if parts != [None]:
                made = 1000 / sum(parts)
                steps, data, compute = steps + made, data + made * parts[0], compute + made * parts[1]
            points.append(Progress(0, len(points), int(steps), data_ms=int(data), compute_ms=int(compute)))
    return points


SLOWDOWNS = {
    "a steady run": ([history((600, 10, 90))], None),
    "a loader that slows": ([history((300, 10, 90), (300, 110, 90))], (2.0, "data")),
    "a device that slows": ([history((300, 10, 90), (300, 10, 150))], (1.6, "compute")),
    "less than 1.5 times": ([history((300, 10, 90), (300, 50, 90))], None),
    "a slow warm-up": ([history((15, 10, 900), (600, 10, 90))], None),
    "a slow spell that has passed": ([history((200, 10, 90), (200, 200, 90), (200, 10, 90))], None),
    "a validation just now": ([history((600, 10, 90), (100, None), (5, 10, 90))], None),
    "a hang at the end": ([history((600, 10, 90), (600, None))], None),
    "a slower node in the next attempt": ([history((300, 10, 90)), history((300, 10, 190))], (2.0, "compute")),
    "too short to tell": ([history((10, 10, 90), (10, 500, 90))], None),
}


@pytest.mark.parametrize("case", SLOWDOWNS)
def test_slowdown(case):
    histories, expected = SLOWDOWNS[case]
    found = timing.find_slowdown(histories)
    assert (found and (round(found.factor, 1), found.part)) == expected


def test_a_slowdown_is_told_with_the_part_that_grew():
    (finding,) = TimeUse(slowdown=timing.find_slowdown([history((300, 10, 90), (300, 110, 90))])).findings()
    assert "2.0 times as long" in finding
    assert "waiting for data, from 10 ms to 110 ms" in finding


def test_a_slow_loader_on_one_rank_is_named_and_never_killed(user):
    command = ["python", str(Path(__file__).with_name("slow_loader.py"))]
    run = user.submit(local=True, command=command, resources={"tasks_per_node": 2})
    assert len(run.finish("completed")["attempts"]) == 1
    for view in (run.explain(), user.cli("status", run.path).stdout):
        assert "Straggler: rank 1, with" in view
        assert "a step of waiting for data" in " ".join(view.split())
    found = json.loads(user.cli("status", run.path, "--json").stdout)["timing"]
    assert found["straggler"] == {"ranks": [1], "part": "data"}
    assert found["ranks"][0]["waiting_ms"] > found["ranks"][0]["data_ms"]
