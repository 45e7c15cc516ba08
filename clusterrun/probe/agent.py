"""Starts the probe in one process.

`boot/sitecustomize.py` opens the agent when the program imports torch or clusterrun. Opening publishes the slot, which
the worker reads, starts the sampler, and installs the hooks in torch. The probe may be loaded twice, injected by the
worker and imported by the program, and the two copies may be of different releases. They share the one agent that the
first of them made.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import os
import signal
import sys

from . import sampler, sigterm
from . import slot as slots
from .failures import exits
from .stacks.activity import Activity
from .state import ProbeState
from .steps import hooks

_KEY = "_clusterrun_agent_1"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


class Agent(ProbeState):
    def __init__(self) -> None:
        super().__init__()
        self._hooked = False  # a forked child inherits the hooks
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        # A loader worker must not count in its parent's slot. A forked rank opens its own at its first step.
        self._inherited = self.slot
        self._reset()

    def open(self) -> None:
        """Become visible to the worker. Until then, and outside a run, the slot is private memory."""
        if self.is_open:
            return
        self.is_open = True
        folder = slots.channel_of(os.environ)
        if not folder:
            return
        try:
            rank = os.environ.get("RANK", "")
            self.slot.rank = int(rank) if rank.isdigit() else slots.NONE
            self.slot, path = slots.create(folder, self.slot)
            self._allow_stack_dumps(path + slots.STACK_DUMP_SUFFIX)
            sampler.start(self)
            atexit.register(self._before_teardown)
            if not self._hooked:
                self._hooked = True
                sigterm.watch(self)
                exits.watch(self)
                hooks.install_when_torch_loads(self)
        except Exception as error:
            self.stand_aside(error)

    def _allow_stack_dumps(self, path: str) -> None:
        """Let the worker ask for the stack by a signal, for when the program holds the GIL and ptrace is forbidden."""
        # NCCL and schedulers use SIGUSR1 and SIGUSR2.
        number = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGURG
        dump = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        # Only the thread that the signal interrupts, as a rule the main one. Any other may be changing its frames.
        faulthandler.register(number, dump, all_threads=False)
        self.slot.dump_signal = number
        # A crash in C++ leaves no traceback. It may come on any thread, and by then all are past changing.
        if not any(map(_has_a_handler, _CRASHES)):
            faulthandler.enable(dump, all_threads=True)

    def _before_teardown(self) -> None:
        """Say that the program is exiting, so that a slow teardown does not pass for the last step that was sampled."""
        self.finalising = True
        self.slot.dump_signal = 0  # the interpreter is about to free its frames, and to remove the signal's handler
        if not self.stands_aside:
            self.slot.write("activity", Activity.EXITING.value)
            self.slot.write("call", "")
            exits.before_teardown(self)


def _has_a_handler(number: int) -> bool:
    """Also one in native code, which `signal.getsignal` does not know of. A JVM handles SIGSEGV in its normal work."""
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return bool(get_handler(number))


def shared_agent() -> Agent:
    """The process's one agent, which may be of another release than this module."""
    if not hasattr(sys, _KEY):
        setattr(sys, _KEY, Agent())
    agent: Agent = getattr(sys, _KEY)
    return agent
