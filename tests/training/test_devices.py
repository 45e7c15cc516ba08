"""Who waits how long for a GPU, on a made-up one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from clusterrun.probe.rescue import devices


class SlowEvent:
    done = False

    def record(self, _stream):
        pass

    def query(self):
        return self.done

    def synchronize(self):
        self.done = True


def test_only_a_rescue_gives_up_on_a_slow_step(monkeypatch):
    for name in "Stream", "current_stream", "device", "stream":
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", SlowEvent)
    monkeypatch.setattr(devices, "_SETTLE_SECONDS", 0)
    readout = devices.DeviceReader(torch.device("cuda", 0))
    readout.mark()

    def read():
        with readout.reading():
            pass

    with ThreadPoolExecutor() as aside, pytest.raises(RuntimeError, match="has not finished"):
        aside.submit(read).result()
    read()
