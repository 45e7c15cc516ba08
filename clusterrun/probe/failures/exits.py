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
            _note_calls(state, owner, name)


def before_teardown(state: ProbeState) -> None:
    slot = state.slot
    uncaught = getattr(sys, "last_traceback", None)
    if uncaught is None:
        slot.ran_to_its_end = not slot.exited_in_this_step
    else:
        stack = _frames(traceback.walk_tb(uncaught))[::-1]
        slot.left_loop = training_loop.has_left(state.training_calls, stack)


def _note_calls(state: ProbeState, owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def exit_and_note(*args: Any, **kwargs: Any) -> Any:
        status = next(iter((*args, *kwargs.values())), None)
        # The first call counts. multiprocessing and others catch it, and exit again with the same status.
        with contextlib.suppress(Exception):
            if status and not state.slot.exited_in_this_step:
                state.slot.write("exit_stack", format_stack(_frames(traceback.walk_stack(sys._getframe(1)))))
                state.slot.write("exit_message", " ".join(status.split()) if isinstance(status, str) else "")
                state.slot.exit_progress_plus_one = state.slot.progress + 1
        return original(*args, **kwargs)

    exit_and_note.__module__, exit_and_note.__qualname__ = owner.__name__, name  # so that pickle finds it
    setattr(owner, name, exit_and_note)


def _frames(walk: Iterable[tuple[Any, int]]) -> list[Frame]:
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk]
