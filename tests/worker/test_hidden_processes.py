"""Sites mount /proc with hidepid=1, so that other users' processes can be listed but not read."""

import subprocess
import sys

import pytest

MOUNT = [
    "unshare",
    "--mount",
    "--pid",
    "--fork",
    "sh",
    "-c",
    'mount -t proc -o hidepid=1 proc /proc && "$@"; exit',
    "-",
]
AS_ANOTHER_USER = """
import os, pathlib, subprocess, tempfile, time
import psutil
from clusterrun.probe import slot as slots
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.worker import tree
from clusterrun.worker.observer import Observer
import ctypes

os.setgroups([]), os.setgid(65534), os.setuid(65534)
ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which a change of user clears
try:
    psutil.Process(1).ppid()
except psutil.AccessDenied:
    print("hidden")

with tempfile.TemporaryDirectory() as channel:
    if (child := os.fork()) == 0:
        kept = slots.create(channel, slots.blank())
        subprocess.run(["sh", "-c", "while :; do :; done"])
    while not list(pathlib.Path(channel).glob("*.slot")):
        time.sleep(0.01)
    observer = Observer(pathlib.Path(channel), {})
    while not (seen := observer.observe(Heartbeat(0, 0), 0)[0]).busy_ticks:
        time.sleep(0.2)
    print("working", seen.memory_bytes > 0, len(tree.descendants(os.getpid())))
"""


def test_a_childs_work_is_seen_under_hidepid():
    if subprocess.run([*MOUNT, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount /proc")
    done = subprocess.run([*MOUNT, sys.executable, "-c", AS_ANOTHER_USER], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["hidden", "working", "True", "2"], done.stderr
