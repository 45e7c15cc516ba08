"""What NVML says about the GPUs. Without a driver it says nothing."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

_SPINNING_PERCENT = 90
_SQUATTED_SHARE = 0.1
_FIRST_ANSWER_SECONDS = 10.0  # a driver that is not kept loaded starts each GPU first
_ANSWER_SECONDS = 0.25
_STUCK_AFTER_SECONDS = 60.0


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, which under a device cgroup counts only the job's GPUs. MIG instances follow the last.
    total_bytes: int = 0
    utilisation: int = 0
    bytes_by_pid: tuple[tuple[int, int], ...] = ()
    fault: str = ""
    uuid: str = ""


class Nvml:
    """Asks on a side thread: with a broken GPU a call may never return, and the worker must go on reporting."""

    def __init__(self) -> None:
        self._driver: _Driver | None = None
        self._latest: list[Gpu] = []
        self._asking: threading.Thread | None = None
        self._asked_at = 0.0
        self.at_start = self._ask(self._connect, _FIRST_ANSWER_SECONDS)

    def read(self) -> list[Gpu]:
        return self._ask(self._refresh, _ANSWER_SECONDS) if self._driver else []

    def _ask(self, question: Callable[[], None], patience_seconds: float) -> list[Gpu]:
        if not (self._asking and self._asking.is_alive()):
            self._asking = threading.Thread(target=_aside, args=[question], daemon=True)
            self._asked_at = time.monotonic()
            try:
                self._asking.start()
            except RuntimeError:  # no memory for a thread
                return self._latest
        self._asking.join(patience_seconds)
        if self._asking.is_alive() and time.monotonic() - self._asked_at > _STUCK_AFTER_SECONDS:
            return [replace(gpu, fault=gpu.fault or "the GPU driver no longer answers") for gpu in self._latest]
        return self._latest

    def _connect(self) -> None:
        self._driver = _Driver()
        self._refresh()

    def _refresh(self) -> None:
        if self._driver:
            self._latest = self._driver.read()


def _aside(question: Callable[[], None]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the worker's own thread
    with contextlib.suppress(Exception):
        question()


class _Driver:
    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml: Any = pynvml
        self._old_ecc_errors: dict[int, int] = {}
        self._answered: set[int] = set()
        # Handles are kept, so that a GPU stays the same one when another drops out of the count.
        self._devices = [self._open(index) for index in range(pynvml.nvmlDeviceGetCount())]
        for parent, _ in list(self._devices):
            for handle in self._mig_instances(parent):
                self._devices.append((handle, Gpu(len(self._devices), uuid=self._uuid(handle))))

    def read(self) -> list[Gpu]:
        return [self._read(handle, gpu) if handle else gpu for handle, gpu in self._devices]

    def _open(self, index: int) -> tuple[Any, Gpu]:
        try:
            handle = self._nvml.nvmlDeviceGetHandleByIndex(index)
        except self._nvml.NVMLError as error:
            return None, Gpu(index, fault=self._fault(index, error))
        return handle, Gpu(index, uuid=self._uuid(handle))

    def _uuid(self, handle: Any) -> str:
        with contextlib.suppress(self._nvml.NVMLError):
            return str(self._nvml.nvmlDeviceGetUUID(handle))
        return ""

    def _mig_instances(self, parent: Any) -> list[Any]:
        nvml = self._nvml
        instances = []
        with contextlib.suppress(nvml.NVMLError):
            if parent and nvml.nvmlDeviceGetMigMode(parent)[0]:
                for place in range(nvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
                    with contextlib.suppress(nvml.NVMLError):  # an empty place, or another job's
                        instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, place))
        return instances

    def _read(self, handle: Any, gpu: Gpu) -> Gpu:
        """Each question may fail alone: MIG has no utilisation, and not all memory has ECC."""
        nvml = self._nvml
        failures = []

        def ask(question: Callable[..., Any], *arguments: int) -> Any:
            try:
                return question(handle, *arguments)
            except nvml.NVMLError as error:
                failures.append(error)

        if (ask(nvml.nvmlDeviceGetMigMode) or [False])[0]:
            return gpu  # its figures, if we may see them, add up all jobs' instances
        failures.clear()
        if (memory := ask(nvml.nvmlDeviceGetMemoryInfo)) is None:
            return replace(gpu, fault=self._fault(gpu.index, failures[0]))
        self._answered.add(gpu.index)
        users = ask(nvml.nvmlDeviceGetComputeRunningProcesses) or []
        rates = ask(nvml.nvmlDeviceGetUtilizationRates)
        errors = ask(nvml.nvmlDeviceGetTotalEccErrors, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        new_errors = errors is not None and errors > self._old_ecc_errors.setdefault(gpu.index, errors)
        return replace(
            gpu,
            total_bytes=memory.total,
            utilisation=rates.gpu if rates else 0,
            bytes_by_pid=tuple((user.pid, user.usedGpuMemory or 0) for user in users),
            fault=f"GPU {gpu.index} has new uncorrectable ECC errors" if new_errors else "",
        )

    def _fault(self, index: int, error: Any) -> str:
        if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST:
            return f"GPU {index} has fallen off the bus"
        if error.value == self._nvml.NVML_ERROR_RESET_REQUIRED:
            return f"GPU {index} needs a reset"
        # A lost GPU often gives only this; but so does one that a container may not use.
        if error.value == self._nvml.NVML_ERROR_UNKNOWN and index in self._answered:
            return f"GPU {index} no longer answers"
        return ""


def memory_of(pid: int, gpus: Sequence[Gpu]) -> int:
    return sum(used for gpu in gpus for user, used in gpu.bytes_by_pid if user == pid)


def spins(pid: int, gpus: Sequence[Gpu], at_start: Sequence[Gpu]) -> bool:
    """Whether a GPU of this process is fully busy, as in a collective that waits, and not with another job's work."""
    foreign = {user for gpu in at_start for user, _ in gpu.bytes_by_pid}
    busy = [dict(gpu.bytes_by_pid) for gpu in gpus if gpu.utilisation >= _SPINNING_PERCENT]
    return any(pid in users and foreign.isdisjoint(users) for users in busy)


def faults(indices: Collection[int], gpus: Sequence[Gpu]) -> str:
    """Only on the given GPUs: without cgroups NVML shows other jobs' too."""
    return "; ".join(dict.fromkeys(gpu.fault for gpu in gpus if gpu.fault and gpu.index in indices))


def assigned(env: Mapping[str, str], gpus: Sequence[Gpu]) -> set[int]:
    """The GPU that a rank would take, for one that failed before NVML ever listed it. Empty where that is unsure."""
    names = [name.strip() for name in env.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    # CUDA puts the fastest first, and NVML goes by the bus. They agree where all GPUs are alike.
    same_order = env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.total_bytes for gpu in gpus} - {0}) <= 1
    visible = []
    for name in names:
        matches = [gpu for gpu in gpus if (same_order and str(gpu.index) == name) or gpu.uuid.startswith(name)]
        if len(matches) != 1:
            break  # as CUDA does at a name that it doesn't know
        visible.append(matches[0].index)
    if "LOCAL_RANK" not in env or len(names) == 1:
        return set(visible)
    return set(visible[int(env["LOCAL_RANK"]) :][:1])


def squatters(indices: Collection[int], at_start: Sequence[Gpu]) -> str:
    """Who held a good part of the given GPUs before the program began. Memory that no process owns may be a cache."""
    found = []
    for gpu in at_start:
        if gpu.index not in indices:
            continue
        held = sum(used for _, used in gpu.bytes_by_pid)
        if held > _SQUATTED_SHARE * gpu.total_bytes:
            pids = ", ".join(str(pid) for pid, _ in gpu.bytes_by_pid)
            found.append(f"other processes ({pids}) held {held / 2**30:.1f} GiB of GPU {gpu.index} at the start")
    return "; ".join(found)
