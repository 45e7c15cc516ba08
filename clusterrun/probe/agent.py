"""The probe's state in one process."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
from typing import Any, Callable

from . import slot as slots

_KEY = "_clusterrun_agent_1"
STACK_DUMP_SUFFIX = ".stack"


class Agent:
    def __init__(self) -> None:
        self._start_afresh()
        self.hooked = False
        self.check_allocations: Callable[[], None] = lambda: None
        os.register_at_fork(after_in_child=self._after_fork)

    def _start_afresh(self) -> None:
        self.slot = slots.blank()
        self.is_open = False
        self.thread = threading.main_thread().ident  # the one that trains
        self.in_backward = False
        self.finalising = False
        self.rescue: Callable[[], None] | None = None
        self.rescue_requests: queue.SimpleQueue[int] | None = None
        self.metrics: dict[str, float] = {}

    def _after_fork(self) -> None:
        # A loader worker must not count in its parent's slot. A forked rank opens its own at its first step.
        self._inherited = self.slot
        self._start_afresh()

    def open(self) -> None:
        """Become visible to the worker. Until then, and outside a run, the slot is private memory."""
        if self.is_open:
            return
        self.is_open = True
        folder = slots.channel_of(os.environ)
        if not folder:
            return
        try:
            from . import hooks, sampler

            rank = os.environ.get("RANK", "")
            self.slot.rank = int(rank) if rank.isdigit() else slots.NONE
            self.slot, path = slots.create(folder, self.slot)
            self._allow_stack_dumps(path + STACK_DUMP_SUFFIX)
            sampler.start(self)
            atexit.register(self._before_teardown)
            hooks.install_when_torch_loads(self)
        except Exception as error:
            self.stand_aside(error)

    def _allow_stack_dumps(self, path: str) -> None:
        """For a program that holds the GIL, where ptrace is forbidden. NCCL and schedulers use SIGUSR1 and 2."""
        number = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGURG
        faulthandler.register(number, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600))
        self.slot.dump_signal = number

    def _before_teardown(self) -> None:
        """The sampler dies with the interpreter, whose slow end must not pass for the step that it saw last."""
        self.finalising = True
        if self.slot.read("activity") != "unseen":
            self.slot.write("activity", "exiting")
            self.slot.write("call", "")

    def stand_aside(self, error: BaseException) -> None:
        """Give up watching, and leave the program running: an unseen program is never killed for lack of steps."""
        message = f"The probe failed ({type(error).__name__}: {error}), so hangs in this process go unnoticed."
        self.note(message)
        self.slot.write("activity", "unseen")
        with contextlib.suppress(Exception):
            print(f"clusterrun: {message}", file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        notes, line = self.slot.read("notes"), " ".join(text.split())
        if line not in notes:
            self.slot.write("notes", f"{notes}{line}\n")

    def find_rank(self) -> None:
        slot = self.slot
        group = None if slot.world_size else default_group()
        if group is not None:
            with contextlib.suppress(RuntimeError, AttributeError):
                slot.rank, slot.world_size = group.rank(), group.size()

    def saw_oom(self, description: str) -> None:
        slot = self.slot
        # Several sources may report one error.
        if slot.oom_progress != slot.progress:
            slot.oom_progress = slot.progress
            slot.ooms += 1
        slot.oom_passes = slot.passes
        slot.write("oom", description)


def default_group() -> Any:
    members = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "GroupMember", None)
    return getattr(members, "WORLD", None)


def shared_agent() -> Agent:
    """The process's one agent. The probe may be loaded twice: injected by the worker, and imported by the program."""
    if not hasattr(sys, _KEY):
        setattr(sys, _KEY, Agent())
    agent: Agent = getattr(sys, _KEY)
    return agent
