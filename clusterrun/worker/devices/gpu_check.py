"""Whether a job's GPUs on this node are there, sound and free. Where no driver is known, nothing is held against it."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from dataclasses import replace

import psutil

from clusterrun.worker.devices import gpus
from clusterrun.worker.devices.amd_gpus import AmdDriver
from clusterrun.worker.devices.gpus import Gpu
from clusterrun.worker.devices.nvidia_gpus import NvidiaDriver

# NVML's codes for a library that is installed and can't work: the driver is not loaded, or has another version.
_DRIVER_FAULTS = (9, 18)
_RELEASE_SECONDS = 15  # the last job's processes may still be on their way out
_LOOK_SECONDS = 0.5


def missing_or_broken(asked: int) -> list[str]:
    driver = _driver()
    if isinstance(driver, Exception):
        return [f"NVML: {driver}"] if getattr(driver, "value", None) in _DRIVER_FAULTS else []
    found = driver.read()
    if len(found) < asked:
        return [f"the driver shows {len(found)} of the job's {asked} GPUs"]
    return list(filter(None, [gpus.faults(_of_the_job(found), found)]))


def occupied() -> list[str]:
    driver = _driver()
    if isinstance(driver, Exception):
        return []
    give_up = time.monotonic() + _RELEASE_SECONDS
    while True:
        found = [_with_others_only(gpu) for gpu in driver.read()]
        squatters = gpus.squatters(_of_the_job(found), found)
        if not squatters or time.monotonic() > give_up:
            return list(filter(None, [squatters]))
        time.sleep(_LOOK_SECONDS)


@functools.cache
def _driver() -> NvidiaDriver | AmdDriver | Exception:
    """NVML's error, where there is neither."""
    try:
        return NvidiaDriver()
    except Exception as error:  # NVML's errors have no common class until it is imported
        with contextlib.suppress(OSError):
            return AmdDriver()
        return error


def _of_the_job(found: list[Gpu]) -> set[int]:
    """Without cgroups the driver shows other jobs' GPUs too."""
    return gpus.assigned({name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}, found)


def _with_others_only(gpu: Gpu) -> Gpu:
    """The job's own processes may hold its GPUs, as a server does that `setup` has started."""
    return replace(gpu, bytes_by_pid=tuple(user for user in gpu.bytes_by_pid if not _is_in_this_job(user[0])))


def _is_in_this_job(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # A server may have overwritten its environment with its name. Then it is enough that it is this user's.
        job = process.environ().get("SLURM_JOB_ID", os.environ["SLURM_JOB_ID"])
        return process.uids().real == os.getuid() and job == os.environ["SLURM_JOB_ID"]
    return False
