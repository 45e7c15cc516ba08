"""Reading a GPU's memory while its default stream is stuck in a collective. On the CPU there is nothing to do."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

import torch

_SETTLE_SECONDS = 60.0


def wait_for_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class DeviceReader:
    """Lets a rescue copy a finished step's state from the GPU, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        # Made now: by the time of a hang, the driver may have no memory left for them.
        self._cuda = (torch.cuda.Stream(device), torch.cuda.Event()) if device.type == "cuda" else None
        self._device = device
        self._marked_by: int | None = None

    def mark(self) -> None:
        """Note that the state is whole once the device has done all that the host has queued so far."""
        if self._cuda:
            self._marked_by = threading.get_ident()
            self._cuda[1].record(torch.cuda.current_stream(self._device))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Within this, on any thread, copies to the host don't queue behind what came after the mark."""
        if not self._cuda:
            yield
            return
        stream, mark = self._cuda
        if threading.get_ident() == self._marked_by:
            mark.synchronize()  # a periodic save: the step may be slow, and it is for the watchdog to call it hung
        deadline = time.monotonic() + _SETTLE_SECONDS
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            while not mark.query():
                if time.monotonic() > deadline:
                    raise RuntimeError("the GPU has not finished the last committed step")
                time.sleep(0.005)
            yield
