"""Records how a program ends: from which line it exited, or that it ran to its end and only the teardown is left."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import sys
import traceback
from typing import Any, Iterable

from ..stacks.frames import Frame, format_stack
from ..state import ProbeState
from ..steps import training_loop


def watch(state: ProbeState) -> None:
    """A `raise SystemExit` passes through none of these, and leaves no line."""
    for owner, name in ((sys, "exit"), (os, "_exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(owner, name):
            setattr(owner, name, _NotedExit(state, owner, name))


def before_teardown(state: ProbeState) -> None:
    slot = state.slot
    uncaught = getattr(sys, "last_traceback", None)
    if uncaught is None:
        slot.ran_to_its_end = not slot.exited_in_this_step
    else:
        stack = _frames(traceback.walk_tb(uncaught))[::-1]
        slot.left_loop = training_loop.has_left(state.training_calls, stack)


class _NotedExit:
    """Takes the place of an exit function. Like that one, and unlike a function of ours, it is never bound."""

    def __init__(self, state: ProbeState, owner: Any, name: str) -> None:
        self._state = state
        self._name = name
        self._original = getattr(owner, name)
        functools.update_wrapper(self, self._original, updated=())
        self.__module__ = owner.__name__

    def __reduce__(self) -> str:
        return self._name  # pickle looks it up in its module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        status = next(iter((*args, *kwargs.values())), None)
        slot = self._state.slot
        # The first call counts. multiprocessing and others catch it, and exit again with the same status.
        with contextlib.suppress(Exception):
            if status and not slot.exited_in_this_step:
                slot.write("exit_stack", format_stack(_frames(traceback.walk_stack(sys._getframe(1)))))
                slot.write("exit_message", " ".join(status.split()) if isinstance(status, str) else "")
                slot.exited_in_a_handler = sys.exc_info()[1] is not None
                slot.exit_progress_plus_one = slot.progress + 1
        return self._original(*args, **kwargs)


def _frames(walk: Iterable[tuple[Any, int]]) -> list[Frame]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk]
