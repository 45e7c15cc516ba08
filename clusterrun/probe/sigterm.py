"""Notice that the program handles a SIGTERM from another process.

A program that handles SIGTERM and exits with 0 looks as if it had completed. So its handler is wrapped, and the wrapper
records the step at which the signal came. The program never sees the wrapper: `signal.signal` and `signal.getsignal`
give it back its own handler.

Python does not tell a handler who sent the signal. A program may end itself by SIGTERM, so the calls by which it can do
that are wrapped too.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
from types import FrameType, ModuleType
from typing import Any, Callable

from .state import ProbeState

_SIGACTION_BYTES = 512  # more than any system's struct sigaction

# The `signal` module looks its functions up here at each call, so even `from signal import signal` leads to ours.
_builtin: Any = sys.modules["_signal"]


def watch(state: ProbeState) -> None:
    set_handler = _builtin.signal
    get_handler = _builtin.getsignal

    @functools.wraps(set_handler)
    def set_wrapped(number: int, handler: Any) -> Any:
        if number == signal.SIGTERM and callable(handler):
            handler = _Handler(state, handler)
        return _unwrapped(set_handler(number, handler))

    @functools.wraps(get_handler)
    def get_unwrapped(number: int) -> Any:
        return _unwrapped(get_handler(number))

    def before_sending_to_self() -> None:
        state.sent_sigterm_to_self = isinstance(get_handler(signal.SIGTERM), _Handler)
        state.own_sigterms += state.sent_sigterm_to_self

    _builtin.signal = set_wrapped
    _builtin.getsignal = get_unwrapped
    _wrap_the_present_handler()
    for module, name, reaches_self in (
        (os, "kill", lambda pid: pid in (os.getpid(), 0, -os.getpgrp())),
        (os, "killpg", lambda group: group in (0, os.getpgrp())),
        (signal, "raise_signal", lambda: True),
        (signal, "pthread_kill", lambda _thread: True),
    ):
        setattr(module, name, _Sender(module, name, reaches_self, before_sending_to_self))


def _wrap_the_present_handler() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if not callable(handler):
        return
    # Setting a handler also resets the system's, which faulthandler or `siginterrupt` may have changed since.
    libc = ctypes.PyDLL(None)
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    libc.sigaction(signal.SIGTERM, None, action)
    with contextlib.suppress(ValueError):  # only the main thread may set one
        signal.signal(signal.SIGTERM, handler)
        libc.sigaction(signal.SIGTERM, action, None)


class _Handler:
    def __init__(self, state: ProbeState, handler: Callable[[int, FrameType | None], object]) -> None:
        self._state = state
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> object:
        self._state.saw_sigterm()
        return self.handler(number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Handler) else handler


class _Sender:
    """Stands in for a built-in function whose last argument is a signal. Like one, it pickles, and is no method."""

    def __init__(
        self, module: ModuleType, name: str, reaches_self: Callable[..., bool], announce: Callable[[], None]
    ) -> None:
        self._send = getattr(module, name)
        functools.update_wrapper(self, self._send)
        self.__module__ = module.__name__
        self._name = name
        self._reaches_self = reaches_self
        self._announce = announce

    def __call__(self, *args: Any) -> Any:
        if args and args[-1] == signal.SIGTERM and self._reaches_self(*args[:-1]):
            self._announce()
        return self._send(*args)

    def __reduce__(self) -> str:
        return self._name
