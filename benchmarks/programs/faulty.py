"""A model whose steps sleep, and which meets each of the scenario's faults once."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import events
import torch
from memory import run_out_of_memory


class Faulty(torch.nn.Linear):
    def __init__(self) -> None:
        super().__init__(8, 1)

    def forward(self, x: torch.Tensor, step: int, micro_batches: int) -> torch.Tensor:
        if step % events.SCENARIO["steps"] == 0 and events.RANK == 1 and not Path(f"fired-{step}").exists():
            _fire(step)
        if step > events.SCENARIO["quick_steps"]:
            time.sleep(events.SCENARIO["step_seconds"] / micro_batches)
        return super().forward(x).square().mean()


def _fire(step: int) -> None:
    Path(f"fired-{step}").touch()
    events.record("fault", step, rank=1)
    if events.SCENARIO["fault"] == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if events.SCENARIO["fault"] == "silent_oom":
        with contextlib.suppress(RuntimeError):
            run_out_of_memory()
    threading.Event().wait()
