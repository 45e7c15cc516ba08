"""When lines that have no steps count as idle."""

import pytest

from clusterrun.rules.stalls.idleness import IdleWatch, WorkReport
from clusterrun.worker.devices.gpus import Gpu, may_work_for

LIMIT = 10
OTHER_NODES = {  # what the second node reports at each second, beside one that idles; when the limit is passed
    "it idles too": (lambda second: WorkReport(second, 0), 12),
    "it works until second 20": (lambda second: WorkReport(second, min(second, 20)), 32),
    "it ends at second 20, after work": (lambda second: WorkReport(min(second, 20), min(second, 20), second >= 20), 32),
    "it works a little every 9 seconds": (lambda second: WorkReport(second, second // 9), None),
    "its file stands still": (lambda second: WorkReport(1, 0), None),
    "it has no file": (lambda second: None, None),
}


@pytest.mark.parametrize("name", OTHER_NODES)
def test_idle_means_on_all_nodes_and_seen_to_be(name):
    other, expected = OTHER_NODES[name]
    watch = IdleWatch(2, LIMIT, 0)

    def is_past(second):
        reports = {0: WorkReport(second, 0), 1: other(second)}
        return watch.is_past_the_limit(second, {node: report for node, report in reports.items() if report})

    assert next(filter(is_past, range(100)), None) == expected


def test_time_spent_suspended_is_not_idle():
    watch = IdleWatch(1, LIMIT, 0)
    seconds = [0, 1, 3600, 3601, 3602]
    assert not any(watch.is_past_the_limit(now, {0: WorkReport(tick, 0)}) for tick, now in enumerate(seconds))


@pytest.mark.parametrize(
    ("utilisation", "user", "works"), [(90, 1, True), (None, 1, True), (0, 1, False), (90, 2, False)]
)
def test_a_gpu_counts_unless_it_is_seen_to_idle_or_is_another_jobs(utilisation, user, works):
    assert may_work_for({1}, [Gpu(0, utilisation=utilisation, bytes_by_pid=((user, 1 << 30),))]) == works
