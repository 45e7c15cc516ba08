"""NVML's readings, from a made-up driver behind the real module's constants and errors."""

import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import pytest

from clusterrun.worker.devices import amd_gpus, gpu_reader, gpus
from clusterrun.worker.devices.gpu_reader import GpuReader
from clusterrun.worker.devices.gpus import Gpu

GIB = 2**30


@dataclass
class Device:
    """An answer that is one of NVML's errors is raised, and one that is an event is waited for."""

    UUID: object = "GPU-aa"
    MemoryInfo: object = field(default_factory=lambda: SimpleNamespace(total=80 * GIB))
    ComputeRunningProcesses: object = ()
    UtilizationRates: object = field(default_factory=lambda: SimpleNamespace(gpu=100))
    TotalEccErrors: object = 3
    MigMode: object = field(default_factory=lambda: error("NOT_SUPPORTED"))
    MaxMigDeviceCount: object = 2
    instances: tuple = ()


def error(name):
    return pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{name}"))


def answer(value):
    if isinstance(value, threading.Event):
        value.wait()
        value = error("TIMEOUT")
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def devices(monkeypatch):
    devices = []
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(devices))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: answer(devices[index]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", lambda gpu, place: answer(gpu.instances[place]))
    for name in Device.__dataclass_fields__.keys() - {"instances"}:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda gpu, *_, name=name: answer(getattr(gpu, name)))
    monkeypatch.setattr(gpu_reader, "_ANSWER_SECONDS", 60)
    return devices


FAULTS = {  # what changes after the start, and the fault
    "old ECC errors are none": ({}, ""),
    "new ones are": ({"TotalEccErrors": 4}, "GPU 0 has new uncorrectable ECC errors"),
    "also where the driver can't list processes": (
        {"TotalEccErrors": 4, "ComputeRunningProcesses": error("FUNCTION_NOT_FOUND")},
        "GPU 0 has new uncorrectable ECC errors",
    ),
    "a lost GPU": ({"MemoryInfo": error("GPU_IS_LOST")}, "GPU 0 has fallen off the bus"),
    "one that gives no reason": ({"MemoryInfo": error("UNKNOWN")}, "GPU 0 no longer answers"),
    "one that we may not ask": ({"MemoryInfo": error("NO_PERMISSION")}, ""),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault(devices, case):
    changes, fault = FAULTS[case]
    devices.append(Device())
    nvml = GpuReader()
    vars(devices[0]).update(changes)
    assert gpus.faults({0}, nvml.read()) == fault


def test_a_gpu_that_never_answered_is_blamed_only_if_it_is_lost(devices):
    devices += [error("UNKNOWN"), error("GPU_IS_LOST"), Device(MemoryInfo=error("UNKNOWN"))]
    assert gpus.faults({0, 1, 2}, GpuReader().read()) == "GPU 1 has fallen off the bus"


def test_a_driver_that_hangs_does_not_hold_the_worker_up(devices, monkeypatch):
    devices.append(Device())
    nvml = GpuReader()
    devices[0].MemoryInfo = release = threading.Event()
    monkeypatch.setattr(gpu_reader, "_ANSWER_SECONDS", 0.01)
    assert nvml.read() == nvml.at_start
    monkeypatch.setattr(gpu_reader, "_STUCK_AFTER_SECONDS", 0)
    assert gpus.faults({0}, nvml.read()) == "the GPU driver no longer answers"
    release.set()


def test_under_mig_another_jobs_instance_is_no_squatter(devices):
    theirs, ours = (SimpleNamespace(pid=pid, usedGpuMemory=30 * GIB) for pid in (9, 7))
    instance = Device("MIG-bb", UtilizationRates=error("NOT_SUPPORTED"))
    devices.append(Device(MigMode=[1, 1], ComputeRunningProcesses=[theirs], instances=(error("NOT_FOUND"), instance)))
    nvml = GpuReader()
    instance.ComputeRunningProcesses = [ours]
    assert gpus.assigned({"CUDA_VISIBLE_DEVICES": "MIG-bb", "LOCAL_RANK": "0"}, nvml.at_start) == {1}
    assert gpus.memory_of(7, nvml.read()) == 30 * GIB
    assert gpus.squatters({0, 1}, nvml.at_start) == ""


def test_only_our_own_gpus_are_evidence():
    ours = Gpu(0, 80 * GIB, utilisation=100, bytes_by_pid=((7, GIB),))
    shared = Gpu(1, 80 * GIB, utilisation=100, bytes_by_pid=((8, GIB), (9, 60 * GIB)), fault="GPU 1 is broken")
    at_start = [Gpu(1, bytes_by_pid=((9, GIB),))]
    assert [gpus.spins(pid, [ours, shared], at_start) for pid in (7, 8)] == [True, None]
    assert (gpus.faults({0}, [ours, shared]), gpus.faults({1}, [ours, shared])) == ("", "GPU 1 is broken")
    assert gpus.squatters({0}, [ours, shared]) == ""
    assert "61.0 GiB of GPU 1" in gpus.squatters({1}, [ours, shared])


ASSIGNED = {  # CUDA_VISIBLE_DEVICES, LOCAL_RANK, and NVML's indices
    "its place in the list": ("2,3", "1", {3}),
    "the only one it sees": ("2", "1", {2}),
    "all, for a launcher": ("2,3", None, {2, 3}),
    "by UUID, whole or begun": ("GPU-3f,GPU-1", "1", {1}),
    "none after a bad name": ("0,-1,2", "2", set()),
    "none without a list": ("", "0", set()),
}


@pytest.mark.parametrize("case", ASSIGNED)
def test_the_gpu_that_a_rank_would_take(case):
    visible, local_rank, expected = ASSIGNED[case]
    env = {"CUDA_VISIBLE_DEVICES": visible} | ({"LOCAL_RANK": local_rank} if local_rank else {})
    assert gpus.assigned(env, [Gpu(index, GIB, uuid=f"GPU-{index}f") for index in range(4)]) == expected


def test_unlike_gpus_have_cudas_numbers_only_in_bus_order():
    unlike, env = [Gpu(0, 16 * GIB), Gpu(1, 80 * GIB)], {"CUDA_VISIBLE_DEVICES": "0"}
    assert gpus.assigned(env, unlike) == set()
    assert gpus.assigned(env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, unlike) == {0}


def test_amds_cards_are_read_from_sysfs(tmp_path, monkeypatch):
    files = {
        "kfd/kfd/topology/nodes/0/gpu_id": "0",
        "kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 16\ndrm_render_minor 0",
        "kfd/kfd/topology/nodes/1/name": "another job's",
        "kfd/kfd/topology/nodes/2/gpu_id": "4242",
        "kfd/kfd/topology/nodes/2/properties": "simd_count 440\ndrm_render_minor 129",
        "kfd/kfd/proc/77/vram_4242": GIB,
        "kfd/kfd/proc/78/vram_4242": 0,
        "drm/renderD129/device/gpu_busy_percent": 100,
        "drm/renderD129/device/mem_info_vram_total": 64 * GIB,
    }
    for name, text in files.items():
        (tmp_path / "class" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "class" / name).write_text(f"{text}\n")
    monkeypatch.setattr(amd_gpus, "SYSFS", tmp_path)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: answer(error("LIBRARY_NOT_FOUND")))
    cards = GpuReader().at_start
    assert cards == [Gpu(0, 64 * GIB, 100, ((77, GIB),))]
    assert [gpus.spins(pid, cards, []) for pid in (77, 78)] == [True, None]
