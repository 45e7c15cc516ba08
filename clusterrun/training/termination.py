"""SIGTERM means: save, then go. SIGKILL may follow within five seconds."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from clusterrun.probe.program import PLANNED_STOP_STATUS
from clusterrun.probe.side_threads import SideThread

from .keeper import NotRescuable
from .notes import tell

_BOUNDARY_SECONDS = 2.0
_GIVE_UP_SECONDS = 120.0
_CLOSE = 0  # no signal has this number


class Termination:
    """The ranks get a moment to stop together at a step boundary. Failing that, a side thread rescues and exits."""

    _active: Termination | None = None

    def __init__(self, rescue: Callable[[], None]) -> None:
        self.requested = False
        self._rescue = rescue
        self._closed = threading.Event()
        if threading.current_thread() is not threading.main_thread():
            return  # Python gives signals to the main thread only
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._handler_before = signal.signal(signal.SIGTERM, self._handle)
        # A rank inside a collective runs no Python handler, but the signal's number is still written here.
        self._wakeup_before = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if self._wakeup_before != -1:  # an event loop's, which needs it more
            signal.set_wakeup_fd(self._wakeup_before)
        Termination._active = self
        SideThread(lambda thread: self._watch(thread, reader))

    def close(self) -> None:
        self._closed.set()
        if Termination._active is self:
            self._uninstall()
            with contextlib.suppress(OSError):
                os.write(self._writer, bytes([_CLOSE]))
            os.close(self._writer)

    def _uninstall(self) -> None:
        Termination._active = None
        signal.set_wakeup_fd(self._wakeup_before)
        signal.signal(signal.SIGTERM, signal.SIG_DFL if self._handler_before is None else self._handler_before)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        with contextlib.suppress(OSError):
            os.write(self._writer, bytes([number]))
        if callable(self._handler_before):
            self._handler_before(number, frame)

    def _watch(self, thread: SideThread, reader: int) -> None:
        with os.fdopen(reader, "rb", buffering=0) as signals:
            while (number := thread.rest(signals.read, 1)) != bytes([signal.SIGTERM]):
                if number in (b"", bytes([_CLOSE])):
                    return
            self.requested = True
            if not thread.rest(self._closed.wait, _BOUNDARY_SECONDS) and self._rescue_when_safe():
                for stream in sys.stdout, sys.stderr:
                    with contextlib.suppress(Exception):
                        stream.flush()
                os._exit(PLANNED_STOP_STATUS)

    def _rescue_when_safe(self) -> bool:
        """False if the loop ended by itself meanwhile."""
        deadline = time.monotonic() + _GIVE_UP_SECONDS
        while True:
            try:
                self._rescue()
            except Exception as error:
                if isinstance(error, NotRescuable) and time.monotonic() < deadline:
                    if self._closed.wait(0.02):
                        return False
                    continue
                tell(f"No checkpoint could be taken after SIGTERM: {error}")
            return not self._closed.is_set()


# A forked child, such as a pool's worker, must die of SIGTERM as usual, and its signal must not pass for ours.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if Termination._active is not None:
        Termination._active._uninstall()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
