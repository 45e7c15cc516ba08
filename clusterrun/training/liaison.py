"""What the framework integrations share: the job's batch, the end of a step, and when to save and stop."""

from __future__ import annotations

import enum
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data._utils import signal_handling

from clusterrun.probe import program
from clusterrun.probe.side_threads import SideThread

from .messages import default_device
from .notes import tell
from .settings import Settings


class Duty(enum.IntEnum):
    """In order of urgency: the most urgent on any rank is that of all."""

    NOTHING = 0
    SAVE = 1
    SAVE_AND_STOP = 2


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def tell_once(text: str) -> None:
    if rank() == 0:
        tell(text)


class Liaison:
    def __init__(self) -> None:
        self.settings = Settings().overruled_by(os.environ)
        self._terminated = False
        self._handler_before: Any = None
        self._saved_step, self._saved_at = 0, 0.0

    def accumulation(self, own: int) -> int:
        """The job's wins, or a shrink would change the effective batch."""
        if self.settings.batch_size is None:
            return own
        if own != self.settings.accumulation:
            tell_once(f"The job's accumulation, {self.settings.accumulation}, replaces the program's, {own}.")
        return self.settings.accumulation

    def check_batch_size(self, own: int | None) -> None:
        size = self.settings.batch_size
        if size and own and own * (world_size() if self.settings.batch_scope == "global" else 1) != size:
            tell_once(
                f"The job's batch.size is {size}, but each rank's loader makes batches of {own}. Unless the command "
                "passes {batch_size} on, a shrink saves no memory and raises the effective batch."
            )

    def begin(self, step: int, last_step: float | None, *, accumulates: bool = True) -> None:
        """Training goes on after `step`. From here to `end`, SIGTERM asks for a stop at the next step's end."""
        self._saved_step, self._saved_at = step, time.monotonic()
        program.resumed(step)
        program.expect_steps(int(last_step) if last_step and 0 < last_step < math.inf else None)
        program.cooperate(accumulates=accumulates)
        signal_handling._set_worker_signal_handlers = _set_worker_signal_handlers  # type: ignore[attr-defined]
        if threading.current_thread() is threading.main_thread():
            self._handler_before = signal.signal(signal.SIGTERM, self._on_sigterm)

    def end(self) -> None:
        program.inside_step(False)
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, self._handler_before or signal.SIG_DFL)

    def step_ended(self, step: int) -> Duty:
        """A collective. Each rank hears of a stop at its own moment and has its own clock, yet all must act alike."""
        program.beat(step)
        duty = self._own_duty(step)
        if world_size() == 1:
            return duty
        vote = torch.tensor(int(duty), device=default_device())
        dist.all_reduce(vote, dist.ReduceOp.MAX)
        return Duty(int(vote))

    def save(self, step: int, write: Callable[[], Any]) -> Any:
        with program.phase("saving"), program.saving(step):
            result = write()
        self._saved_step, self._saved_at = step, time.monotonic()
        return result

    def stop(self, step: int) -> NoReturn:
        if rank() == 0:
            print(f"clusterrun: Stopping as asked, with a checkpoint of step {step}.", flush=True)
        raise SystemExit(program.PLANNED_STOP_STATUS)

    def _own_duty(self, step: int) -> Duty:
        if program.stop_requested() or self._terminated:
            return Duty.SAVE_AND_STOP
        steps, seconds = self.settings.every_steps, self.settings.every_seconds
        due = (steps and step - self._saved_step >= steps) or (seconds and time.monotonic() - self._saved_at >= seconds)
        return Duty.SAVE if due else Duty.NOTHING

    def _on_sigterm(self, _number: int, _frame: FrameType | None) -> None:
        self._terminated = True


_set_torchs_handlers: Callable[[], None] = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]


def _set_worker_signal_handlers() -> None:
    """SLURM signals the loader's workers too. Were one to die, torch would raise in its parent before the save."""
    _set_torchs_handlers()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        SideThread(_exit_when_the_parent_asks)


def _exit_when_the_parent_asks(thread: SideThread) -> None:
    while thread.rest(signal.sigwaitinfo, {signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
