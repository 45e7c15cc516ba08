"""W&B's helper processes wake now and then beside any program. That is no work, but their upload is."""

import shutil
import subprocess

import psutil
import pytest

from clusterrun.worker.cpu_io import EffortMeter
from tests.support.waiting import until

_BURST = b"x" * 16_384
CASES = {  # the process's name, whether it moves data in each interval, and how many intervals count as work
    "W&B's monitor takes a sample now and then": ("wandb-symon", [1, 0, 0, 1, 1, 0], 0),
    "W&B uploads": ("wandb-core", [1, 1, 1, 1, 1, 0], 3),
    "any other child works now and then": ("scorer", [1, 0, 0, 1, 1, 0], 3),
}


@pytest.mark.parametrize("case", CASES)
def test_what_counts_as_work(tmp_path, case):
    name, intervals, expected = CASES[case]
    program = shutil.copy(shutil.which("cat"), tmp_path / name)
    with subprocess.Popen(["cat"], executable=program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:

        def move_data():
            child.stdin.write(_BURST)
            child.stdin.flush()
            assert child.stdout.read(len(_BURST)) == _BURST
            until(lambda: process.status() == psutil.STATUS_SLEEPING)  # so that its write has been counted

        process = psutil.Process(child.pid)
        move_data()
        meter = EffortMeter()
        meter.measure([process])
        for moves in intervals:
            if moves:
                move_data()
            meter.measure([process])
    assert meter.busy_ticks == expected
