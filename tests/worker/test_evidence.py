"""What a worker learns from the system."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from clusterrun.probe import slot as slots
from clusterrun.worker import cgroup, stacks
from tests.support.waiting import until

HOLDS_THE_GIL = """
import ctypes, clusterrun
def deep_in_c():
    print(flush=True)
    ctypes.PyDLL(None).pause()
clusterrun.beat()
while True:
    deep_in_c()
"""


@pytest.fixture
def gil_holder(tmp_path):
    env = os.environ | {"CLUSTERRUN_CHANNEL": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_GIL], env=env, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        yield process
        process.kill()


def test_a_stack_without_ptrace(gil_holder, tmp_path):
    (path,) = tmp_path.glob("*.slot")
    number = slots.Slot.from_buffer_copy(path.read_bytes()).dump_signal
    stack = until(lambda: stacks.from_faulthandler(gil_holder.pid, number, next(tmp_path.glob("*.stack"))))
    assert [function for _, _, function in stack] == ["deep_in_c", "<module>"]
    assert gil_holder.poll() is None


@pytest.mark.skipif(os.geteuid() != 0, reason="ptrace may be forbidden")
def test_the_stack_of_a_stopped_process(gil_holder):
    gil_holder.send_signal(signal.SIGSTOP)
    assert [function for _, _, function in until(lambda: stacks.from_py_spy(gil_holder.pid))] == [
        "deep_in_c",
        "<module>",
    ]


V1, V2 = "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n", "max 40\noom 3\noom_kill 2\noom_group_kill 9\n"
TASK_V1, TASK_V2 = "slurm/uid_5/job_7/step_0/task_0", "system.slice/slurmstepd.scope/job_7/step_0/user/task_0"
CGROUPS = {  # /proc/self/cgroup; each mount's branch, folder and file system; the file with the count
    "v2": (f"0::/{TASK_V2}", [("/", "c", "cgroup2 cgroup2 rw")], f"c/{TASK_V2}/memory.events"),
    "v1 beside a v2 without controllers": (
        f"0::/system.slice/slurmd.service\n3:cpuset:/other\n4:memory:/{TASK_V1}",
        [("/", "unified", "cgroup2 none rw"), ("/", "s", "cgroup none rw,cpuset"), ("/", "m", "cgroup none rw,memory")],
        f"m/{TASK_V1}/memory.oom_control",
    ),
    "v1 in a container that has only its own branch": (
        "4:cpu,memory:/docker/ab",
        [("/docker/ab", "m", "cgroup cgroup rw,cpu,memory")],
        "m/memory.oom_control",
    ),
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_the_cgroups_oom_kills(tmp_path, layout):
    membership, mounts, file = CGROUPS[layout]
    (tmp_path / "cgroup").write_text(membership + "\n")
    lines = [f"30 24 0:26 {branch} {tmp_path / folder} rw shared:4 - {kind}\n" for branch, folder, kind in mounts]
    (tmp_path / "mountinfo").write_text("".join(["24 1 8:1 / / rw - ext4 /dev/sda1 rw\n", *lines]))
    assert cgroup.oom_kills(tmp_path) == 0
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(V2 if file.endswith("events") else V1)
    assert cgroup.oom_kills(tmp_path) == 2
