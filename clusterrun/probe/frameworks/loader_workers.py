"""Keeps a loader's workers alive through the SIGTERM that SLURM sends to every process of a job.

If one died, torch would raise in its parent before that has saved.
"""

from __future__ import annotations

import os
import signal
import subprocess
from typing import Any, Callable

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
        # A child would inherit the blocked signal, and a decoder that the data set starts could then not be ended.
        os.register_at_fork(after_in_child=_unblock)
        Patches().wrap(subprocess.Popen, "__init__", _start_unblocked)


def _unblock() -> Any:
    return signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _start_unblocked(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    mask = _unblock()
    try:
        start(*args, **kwargs)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _exit_when_the_parent_asks(thread: SideThread) -> None:
    while thread.rest(signal.sigwaitinfo, {signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
