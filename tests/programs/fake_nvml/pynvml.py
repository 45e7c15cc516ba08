"""Stands in for NVML in the workers. Its one GPU is fully busy, for the processes that have a file in $FAKE_GPU.

With the file `mig` there it has no utilisation, as a MIG instance has none. The file `percent` gives another.
"""
# ruff: noqa: E731

import os
from pathlib import Path
from types import SimpleNamespace

NVML_MEMORY_ERROR_TYPE_UNCORRECTED = NVML_VOLATILE_ECC = 0
FOLDER = Path(os.environ["FAKE_GPU"])


class NVMLError(Exception):
    pass


def _unsupported(*_):
    raise NVMLError


def _users(_):
    return [SimpleNamespace(pid=int(file.name), usedGpuMemory=2**30) for file in FOLDER.glob("[0-9]*")]


def _rates(_):
    if (FOLDER / "mig").exists():
        raise NVMLError
    percent = FOLDER / "percent"
    return SimpleNamespace(gpu=int(percent.read_text()) if percent.exists() else 100)


nvmlInit = dict
nvmlDeviceGetCount = lambda: 1
nvmlDeviceGetHandleByIndex = nvmlDeviceGetUUID = lambda _: "GPU-aa"
nvmlDeviceGetMigMode = nvmlDeviceGetTotalEccErrors = _unsupported
nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=80 * 2**30)
nvmlDeviceGetComputeRunningProcesses = _users
nvmlDeviceGetUtilizationRates = _rates
