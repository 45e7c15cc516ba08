"""Reads the node's GPUs from whichever driver it has. Without one, there are none."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from clusterrun.worker.devices.amd_gpus import AmdDriver
from clusterrun.worker.devices.gpus import Gpu
from clusterrun.worker.devices.nvidia_gpus import NvidiaDriver

_FIRST_ANSWER_SECONDS = 10.0  # a driver that is not kept loaded starts each GPU first
_ANSWER_SECONDS = 0.25
_STUCK_AFTER_SECONDS = 60.0


class GpuReader:
    """Asks on a side thread: with a broken GPU a call may never return, and the worker must go on reporting."""

    def __init__(self) -> None:
        self._driver: NvidiaDriver | AmdDriver | None = None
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
        try:
            self._driver = NvidiaDriver()
        except Exception:  # NVML's errors have no common class until it is imported
            self._driver = AmdDriver()
        self._refresh()

    def _refresh(self) -> None:
        if self._driver:
            self._latest = self._driver.read()


def _aside(question: Callable[[], None]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the worker's own thread
    with contextlib.suppress(Exception):
        question()
