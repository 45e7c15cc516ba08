"""Keeps a loader's workers alive through the SIGTERM that SLURM sends to every process of a job.

If one died, torch would raise in its parent before that has saved.
"""

from __future__ import annotations

import os
import signal
from typing import Callable

from torch.utils.data._utils import signal_handling

from ..side_threads import SideThread
from .patches import Patches


def obey_only_their_parent(patches: Patches) -> None:
    """For the workers that are forked while `patches` last."""
    patches.wrap(signal_handling, "_set_worker_signal_handlers", _set_handlers)


def _set_handlers(set_torchs_handlers: Callable[[], None]) -> None:
    set_torchs_handlers()
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        SideThread(_exit_when_the_parent_asks)


def _exit_when_the_parent_asks(thread: SideThread) -> None:
    while thread.rest(signal.sigwaitinfo, {signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
