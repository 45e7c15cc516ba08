"""What the framework integrations share: the job's batch, the end of a step, and when to save and stop.

The framework owns the loop and the checkpoint's format. Each of `lightning.py`, `huggingface.py` and `speechbrain.py`
hooks into its framework, and calls an `Integration` when training begins, after each optimizer step and around each
save. The answer after a step is the same on all ranks.
"""

from __future__ import annotations

import enum
import math
import os
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data._utils import signal_handling

from clusterrun.probe import program
from clusterrun.probe.side_threads import SideThread
from clusterrun.training.ddp.collectives import default_device
from clusterrun.training.notes import tell
from clusterrun.training.settings import TrainingSettings
from clusterrun.training.sigterm import SigtermHandler


class AfterStep(enum.IntEnum):
    """What to do after a step, in order of urgency. All ranks do the most urgent that any of them asks for."""

    NOTHING = 0
    SAVE = 1
    SAVE_AND_STOP = 2


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def tell_once(text: str) -> None:
    """Tell the user, from rank 0 alone."""
    if rank() == 0:
        tell(text)


class Integration:
    def __init__(self) -> None:
        self.settings = TrainingSettings().overruled_by(os.environ)
        self._sigterm = SigtermHandler()
        self._saved_step = 0
        self._saved_at = 0.0

    def accumulation(self, own: int) -> int:
        """The accumulation to train with: the job's wins, or a shrink would change the effective batch."""
        if self.settings.batch_size is None:
            return own
        if own != self.settings.accumulation:
            tell_once(f"The job's accumulation, {self.settings.accumulation}, replaces the program's, {own}.")
        return self.settings.accumulation

    def check_batch_size(self, own: int | None) -> None:
        """Warn if the program's loader does not use the job's batch size."""
        size = self.settings.batch_size
        if size and own and own * (world_size() if self.settings.batch_scope == "global" else 1) != size:
            tell_once(
                f"The job's batch.size is {size}, but each rank's loader makes batches of {own}. Unless the command "
                "passes {batch_size} on, a shrink saves no memory and raises the effective batch."
            )

    def begin(self, step: int, last_step: float | None, *, accumulates: bool = True) -> None:
        """Say that training goes on after `step`. From here to `end`, SIGTERM asks for a stop after the next step."""
        self._saved_step = step
        self._saved_at = time.monotonic()
        program.resumed(step)
        program.expect_steps(int(last_step) if last_step and 0 < last_step < math.inf else None)
        program.cooperate(accumulates=accumulates)
        signal_handling._set_worker_signal_handlers = _set_worker_signal_handlers  # type: ignore[attr-defined]
        self._sigterm.install()

    def end(self) -> None:
        program.inside_step(False)
        if self._sigterm.is_installed:
            self._sigterm.uninstall()

    def step_ended(self, step: int) -> AfterStep:
        """Count the step, and agree with the other ranks on what to do now. All ranks must call this.

        They vote, because each hears of a stop at its own moment and has its own clock.
        """
        program.beat(step)
        after_step = self._own_vote(step)
        if world_size() == 1:
            return after_step
        vote = torch.tensor(int(after_step), device=default_device())
        dist.all_reduce(vote, dist.ReduceOp.MAX)
        return AfterStep(int(vote))

    def save(self, step: int, write: Callable[[], Any]) -> Any:
        with program.phase("saving"), program.saving(step):
            program.before_save()
            result = write()
        self._saved_step = step
        self._saved_at = time.monotonic()
        return result

    def stop(self, step: int) -> NoReturn:
        if rank() == 0:
            print(f"clusterrun: Stopping as asked, with a checkpoint of step {step}.", flush=True)
        raise SystemExit(program.PLANNED_STOP_STATUS)

    def _own_vote(self, step: int) -> AfterStep:
        if program.stop_requested() or self._sigterm.received:
            return AfterStep.SAVE_AND_STOP
        steps = self.settings.every_steps
        seconds = self.settings.every_seconds
        due = (steps and step - self._saved_step >= steps) or (seconds and time.monotonic() - self._saved_at >= seconds)
        return AfterStep.SAVE if due else AfterStep.NOTHING


_set_torchs_handlers: Callable[[], None] = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]


def _set_worker_signal_handlers() -> None:
    """In a loader worker, obey only a SIGTERM that comes from its parent.

    SLURM signals the workers too. If one died, torch would raise in the parent before it has saved.
    """
    _set_torchs_handlers()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        SideThread(_exit_when_the_parent_asks)


def _exit_when_the_parent_asks(thread: SideThread) -> None:
    while thread.rest(signal.sigwaitinfo, {signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
