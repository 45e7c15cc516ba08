"""What a node finds out about itself, in a real process, with a stand-in for NVML."""

import os
import socket
import subprocess
import sys

import pytest

from clusterrun.records.node_check import Check
from clusterrun.rules.node_checks import faults_in
from clusterrun.worker.devices import gpu_check
from clusterrun.worker.devices.gpus import Gpu
from clusterrun.worker.node_check import Order
from tests.support.user import PROGRAMS


def fault_of(order, **env):
    env = os.environ | order.as_environment() | {"SLURMD_NODENAME": "n1", "SLURM_JOB_ID": "7"} | env
    argv = [sys.executable, "-X", "importtime", "-m", "clusterrun.worker.node_check"]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
    assert " torch" not in done.stderr
    return next(iter(faults_in(done.stdout, ["n1"])), None)


def test_a_sound_node_passes_and_leaves_nothing_behind(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as master:
        assert fault_of(Order(str(tmp_path), 0, *master.getsockname(), "true", 60)) is None
    assert not list(tmp_path.iterdir())


def test_a_run_directory_that_is_not_mounted(tmp_path):
    fault = fault_of(Order(run_dir=str(tmp_path / "not there")))
    assert (fault.check, fault.evidence) == (Check.STORAGE, ("No such file or directory",))


def test_a_port_that_is_closed():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        fault = fault_of(Order(master_address="127.0.0.1", master_port=closed.getsockname()[1]))
    assert fault.check is Check.NETWORK and "Connection refused" in fault.evidence[0]


def test_a_health_checks_output_is_bounded_text():
    lines = r"seq 100000; printf '\033[31mred\xff\n'; head -c 300 /dev/zero | tr '\0' x; false; echo not reached"
    evidence = fault_of(Order(health_check=lines, health_check_seconds=60)).evidence
    assert evidence[-4:] == ("100000", " [31mred\ufffd", "x" * 200, "it exited with status 1") and len(evidence) == 11


def test_a_gpu_that_is_missing(tmp_path):
    with_one_gpu = {"PYTHONPATH": str(PROGRAMS / "fake_nvml"), "FAKE_GPU": str(tmp_path)}
    assert fault_of(Order(gpus=1), **with_one_gpu) is None
    assert fault_of(Order(gpus=2), **with_one_gpu).evidence == ("the driver shows 1 of the job's 2 GPUs",)


class Driver:
    def __init__(self, *readings):
        self.readings = list(readings)

    def read(self):
        return self.readings.pop(0) if len(self.readings) > 1 else self.readings[0]


@pytest.fixture
def with_driver(monkeypatch):
    """The job is number 7, and has GPU 1 of a node without cgroups."""
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(gpu_check, "_RELEASE_SECONDS", 1)
    return lambda driver: monkeypatch.setattr(gpu_check, "_driver", lambda: driver)


@pytest.fixture
def process_of_job():
    started = []

    def start(job):
        started.append(subprocess.Popen(["sleep", "1000"], env={"SLURM_JOB_ID": job}))
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()


def held(index, pid):
    return [Gpu(each, 80 << 30, bytes_by_pid=((pid, 40 << 30),) if each == index else ()) for each in (0, 1)]


def test_only_another_jobs_process_that_stays_on_one_of_our_gpus_counts(with_driver, process_of_job):
    foreign, own = process_of_job("6"), process_of_job("7")
    with_driver(Driver(held(1, foreign)))
    assert "held 40.0 GiB of GPU 1" in gpu_check.occupied()[0]
    for harmless in (Driver(held(0, foreign)), Driver(held(1, own)), Driver(held(1, foreign), held(None, foreign))):
        with_driver(harmless)
        assert gpu_check.occupied() == []


def test_only_one_of_our_gpus_counts_as_broken(with_driver):
    with_driver(Driver([Gpu(0, fault="GPU 0 needs a reset"), Gpu(1)]))
    assert gpu_check.missing_or_broken(1) == []
    with_driver(Driver([Gpu(0), Gpu(1, fault="GPU 1 needs a reset")]))
    assert gpu_check.missing_or_broken(1) == ["GPU 1 needs a reset"]


@pytest.mark.parametrize(
    ("name", "fails"), [("DRIVER_NOT_LOADED", True), ("LIB_RM_VERSION_MISMATCH", True), ("LIBRARY_NOT_FOUND", False)]
)
def test_a_driver_that_is_broken_fails_and_one_that_is_not_known_does_not(with_driver, name, fails):
    import pynvml

    with_driver(pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{name}")))
    assert bool(gpu_check.missing_or_broken(1)) == fails


@pytest.mark.gpu
def test_a_real_gpu_passes_until_another_jobs_process_holds_it():
    import torch

    if (count := torch.cuda.device_count()) < 1:
        pytest.skip("needs a GPU")
    assert fault_of(Order(gpus=count + 1), CUDA_VISIBLE_DEVICES="0").check is Check.GPUS
    a_quarter = "torch.empty(torch.cuda.mem_get_info()[1] // 4, dtype=torch.uint8, device=0)"
    hold = f"import sys, torch; held = {a_quarter}; print(); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", hold], env=os.environ | {"SLURM_JOB_ID": "6"}, **pipes) as holder:
        holder.stdout.readline()
        assert fault_of(Order(gpus=1), CUDA_VISIBLE_DEVICES="0").check is Check.FREE_GPUS
        assert fault_of(Order(gpus=1), CUDA_VISIBLE_DEVICES="0", SLURM_JOB_ID="6") is None
