"""Why GPUs idle, from made-up heartbeats of two ranks, one a second."""

from dataclasses import dataclass, replace

import pytest

from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.runs.live.progress import Progress
from clusterrun.runs.usage.idle_meter import IdleMeter
from clusterrun.worker.devices import gpus
from clusterrun.worker.devices.gpus import Gpu

COMPUTES = {"compute_ms": 1000}
WAITS = {"sync_ms": 1000}


@dataclass(frozen=True)
class Second:
    """What the job does in each second."""

    samples: tuple[dict[str, int], ...] = (COMPUTES, COMPUTES)  # what the probe adds, on each rank
    percents: tuple[int, ...] = (95, 95)  # of each GPU
    steps: int = 1
    works: bool = True
    activity: Activity = Activity.FORWARD


TRAINING = Second()
STARTING = Second(({}, {}), (0, 0), steps=0, activity=Activity.OTHER)
UNSEEN = replace(STARTING, activity=Activity.UNSEEN)
STARVED = Second(({"data_ms": 800, "compute_ms": 200},) * 2, (20, 20))
STRAGGLING = Second((COMPUTES, {"compute_ms": 200, "sync_ms": 800}), (100, 100))
STALLED = Second(({"other_ms": 1000}, WAITS), (0, 100), steps=0, works=False)


class Job:
    def __init__(self):
        self.meter = IdleMeter()
        self.ranks = [Heartbeat(rank, rank, "n1") for rank in range(2)]
        self.progress = Progress(0, 0)

    def spend(self, seconds, second):
        for _ in range(seconds):
            self.ranks = [_later(rank, second) for rank in self.ranks]
            quiet = 0 if second.works else self.progress.quiet_seconds + 1
            plain = Progress(0, self.progress.seconds + 1, self.ranks[0].steps, quiet_seconds=quiet)
            self.progress = self.meter.measure(plain, self.ranks)
        return self.progress

    def wasted(self):
        return {reason: seconds for reason, seconds in self.progress.idle_seconds.items() if seconds}


def _later(rank, second):
    return replace(
        rank,
        pid=0 if second.activity is Activity.UNSEEN else 1,
        activity=second.activity,
        steps=rank.steps + second.steps,
        gpu_percents=tuple(enumerate(second.percents)),
        **{name: getattr(rank, name) + added for name, added in second.samples[rank.rank].items()},
    )


RULES = {  # 100 seconds of this after a healthy start; the reason; the seconds wasted on it
    "a healthy job wastes nothing": (TRAINING, "none", 0),
    "nor without a GPU's word": (replace(TRAINING, percents=()), "none", 0),
    "all ranks wait for data": (STARVED, "data_wait", 80),
    "which the probe sees by itself": (replace(STARVED, percents=()), "data_wait", 80),
    "a wait for data costs nothing while the GPUs are busy": (replace(STARVED, percents=(100, 100)), "none", 0),
    "a straggler's peers spin, and waste their time all the same": (STRAGGLING, "straggler", 40),
    "a stall is not taken for a straggler": (STALLED, "stall", 100),
    "a loader that stands still is a wait for data": (replace(STALLED, activity=Activity.DATA), "data_wait", 100),
    "two of four GPUs are never used": (replace(TRAINING, percents=(95, 95, 0, 0)), "unused_gpus", 45),
    "a validation is work": (replace(TRAINING, steps=0), "other_work", 0),
    "idle GPUs with no cause in sight": (replace(TRAINING, percents=(10, 10)), "unknown", 0),
    "a program that only beats": (Second(({"other_ms": 1000},) * 2, ()), "unknown", 0),
    "the script goes on to a program that the probe can't see": (replace(UNSEEN, works=False), "unknown", 0),
}


@pytest.mark.parametrize("rule", RULES)
def test_the_reason_and_its_cost(rule):
    second, reason, seconds = RULES[rule]
    job = Job()
    job.spend(19, STARTING)
    job.spend(61, TRAINING)
    assert job.spend(100, second).idle_reason == reason
    expected = {"startup": 20, reason: seconds} if seconds else {"startup": 20}
    assert job.wasted() == pytest.approx(expected, abs=6)


@pytest.mark.parametrize("trouble", [STARVED, STRAGGLING, STALLED])
def test_the_reason_passes_with_the_trouble_and_its_cost_stays(trouble):
    job = Job()
    job.spend(31, TRAINING)
    job.spend(300, trouble)
    cost = job.wasted()
    now = job.spend(45, TRAINING)
    assert (now.idle_reason, now.gpu_percent) == ("none", 95)
    assert job.wasted() == pytest.approx(cost, abs=2)


def test_a_slow_step_is_no_stall():
    job = Job()
    job.spend(60, STARTING)
    for _ in range(5):
        job.spend(1, TRAINING)
        now = job.spend(40, replace(TRAINING, steps=0, works=False))
        assert (now.idle_reason, now.seconds_since_step) == ("none", 40)


def test_time_before_the_probe_sees_the_program_is_startup_only_once_it_does():
    job = Job()
    assert job.spend(10, UNSEEN).idle_reason == "startup"
    assert (job.spend(90, UNSEEN).idle_reason, job.wasted()) == ("unknown", {})
    assert (job.spend(1, STARTING).idle_reason, job.wasted()) == ("startup", {"startup": 101})
    assert job.progress.seconds_since_step is None


def test_the_mean_utilisation_covers_only_the_time_in_which_it_was_known():
    job = Job()
    job.spend(30, replace(TRAINING, percents=(100, 60)))
    job.spend(10, replace(TRAINING, percents=(0, 0)))
    now = job.spend(60, replace(TRAINING, percents=()))
    assert (now.gpu_percent, now.gpu_mean_percent, now.gpu_measured_seconds) == (None, 60, 40)


def test_a_new_supervisor_goes_on_with_the_old_ones_figures():
    job = Job()
    job.spend(19, STARTING)
    job.spend(101, STARVED)
    job.meter = IdleMeter()
    job.meter.go_on_from(job.progress)
    now = job.spend(100, STARVED)
    assert job.wasted() == pytest.approx({"startup": 20, "data_wait": 160}, abs=2)
    assert now.gpu_measured_seconds == 220


def test_a_task_reports_all_its_own_gpus_but_none_that_is_shared_or_has_no_figure():
    at_start = [Gpu(0), Gpu(1), Gpu(2, bytes_by_pid=((7, 1),)), Gpu(3), Gpu(4)]
    now = [replace(gpu, utilisation=percent) for gpu, percent in zip(at_start, [90, 0, 50, None, 70], strict=True)]
    own = gpus.visible({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "LOCAL_RANK": "0"}, at_start)
    assert gpus.percents(own, now, at_start) == ((0, 90), (1, 0))
