"""What NVML says about NVIDIA's GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from clusterrun.worker.devices.gpus import Gpu


class NvidiaDriver:
    """Raises an error on a machine without the driver."""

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
            utilisation=rates.gpu if rates else None,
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
