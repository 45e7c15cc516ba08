"""What training does on SIGTERM: save a checkpoint, then exit. SIGKILL may follow within five seconds.

The handler notes the signal. `Loop` and the framework integrations look at it at the end of a step, where the ranks
agree to stop. A rank that is stuck, or in a long validation, doesn't get there, so a side thread then saves and exits.

A SIGTERM that the program sends to a handler of its own is its own affair, and stops nothing.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any, Callable

from .. import program
from ..notes import tell
from ..side_threads import SideThread
from .committed_step import Diverged, NotRescuable

_BOUNDARY_SECONDS = 2.0
_GIVE_UP_SECONDS = 120.0
# Messages to the side thread, beside the numbers of the signals.
_CLOSE = 0
_HANDLED = 255


class SigtermHandler:
    """Gives the ranks a moment to stop together at a step boundary. Failing that, a side thread rescues and exits.

    It is installed from its making until `close`, and passes the signal on to `also`, if that is a function. Without
    a `rescue` it only notes the signal. Off the main thread it does nothing: no other thread may handle signals.
    """

    _active: SigtermHandler | None = None

    def __init__(self, rescue: Callable[[], None] | None, also: Any) -> None:
        self.received = False
        self._handler_ran = False
        self._also = also
        self._closed = threading.Event()
        self._stopping = False
        if threading.current_thread() is not threading.main_thread():
            return
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._handler_before = signal.signal(signal.SIGTERM, self._handle)
        # A rank inside a collective runs no Python handler, but the signal's number is still written to this pipe.
        self._wakeup_before = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if self._wakeup_before != -1:  # it is an event loop's, which can't do without it
            signal.set_wakeup_fd(self._wakeup_before)
        SigtermHandler._active = self
        self._own_sigterms = program.own_sigterms()  # those that the side thread has passed over, or came before it
        SideThread(lambda thread: self._watch(thread, reader, rescue))

    def stand_down(self) -> None:
        """The ranks have agreed to stop and are saving together, which the side thread must not cut short."""
        self._stopping = True

    def close(self) -> None:
        self._closed.set()
        if SigtermHandler._active is self:
            self.uninstall()
            self._wake_watcher(_CLOSE)
            os.close(self._writer)

    def uninstall(self) -> None:
        SigtermHandler._active = None
        signal.set_wakeup_fd(self._wakeup_before)
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._handler_before or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not (callable(self._also) and program.last_sigterm_was_own()):
            self.received = self._handler_ran = True
            self._wake_watcher(_HANDLED)
        if callable(self._also):
            self._also(number, frame)

    def _wake_watcher(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._writer, bytes([number]))

    def _watch(self, thread: SideThread, reader: int, rescue: Callable[[], None] | None) -> None:
        with os.fdopen(reader, "rb", buffering=0) as signals:
            while not self._asks_for_a_stop(message := thread.rest(signals.read, 1)):
                if message in (b"", bytes([_CLOSE])):
                    return
            self.received = True
            stopped_at_boundary = thread.rest(self._closed.wait, _BOUNDARY_SECONDS)
            if stopped_at_boundary or rescue is None:
                return
            self._rescue_when_safe(rescue)
            if self._is_needed():
                if not self._handler_ran:  # else the exit would look like an error of the program's own
                    program.exits_on_unhandled_sigterm()
                for stream in sys.stdout, sys.stderr:
                    with contextlib.suppress(Exception):
                        stream.flush()
                os._exit(program.PLANNED_STOP_STATUS)

    def _asks_for_a_stop(self, message: bytes) -> bool:
        if message == bytes([signal.SIGTERM]) and self._own_sigterms < program.own_sigterms():
            self._own_sigterms += 1
            return False  # where the program has no handler of its own, ours follows this up
        return message in (bytes([signal.SIGTERM]), bytes([_HANDLED]))

    def _is_needed(self) -> bool:
        return not (self._closed.is_set() or self._stopping)

    def _rescue_when_safe(self, rescue: Callable[[], None]) -> None:
        """Try until the rank holds a finished step, the loop ends by itself, or the time is up."""
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        while self._is_needed():
            try:
                rescue()
                return
            except Exception as error:
                may_pass = isinstance(error, NotRescuable) and not isinstance(error, Diverged)
                if not may_pass or time.monotonic() >= deadline:
                    tell(f"No checkpoint could be taken after SIGTERM: {error}")
                    return
            self._closed.wait(0.02)


# A forked child, such as a pool's worker, must die of SIGTERM as usual, and must not write to its parent's pipe. So the
# signal is blocked during a fork, until the child has removed the handler.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if SigtermHandler._active is not None:
        SigtermHandler._active.uninstall()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
