"""Records which W&B runs the program brought to their end, as against those that a fault or a stop cut short.

A run counts as cut short until it is seen to end well, so a killed process has nothing to write.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from dataclasses import replace
from typing import Any, NamedTuple

from ..agent import shared_agent
from .wandb_calls import WandbRun
from .wandb_records import WandbRecords


class _OpenRun(NamedTuple):
    run: WandbRun
    records: WandbRecords
    pid: int  # a forked child inherits the run, but its exit does not end it


class WandbEndings:
    def __init__(self, run_class: Any) -> None:
        self._open: dict[str, _OpenRun] = {}
        atexit.register(self._at_exit)

        # The public `finish` would not do: the end of a `with` block passes it by.
        original = run_class._finish

        @functools.wraps(original)
        def finish(run: Any, *args: Any, **kwargs: Any) -> Any:
            exit_code = args[0] if args else kwargs.get("exit_code")
            is_handling_an_error = sys.exc_info()[1] is not None  # as in `finally: wandb.finish()`
            self._ended(run.id, has_failed=bool(exit_code) or is_handling_an_error)
            return original(run, *args, **kwargs)

        run_class._finish = finish

    def watch(self, run: WandbRun, records: WandbRecords) -> None:
        self._open[run.id] = _OpenRun(run, records, os.getpid())

    def is_open(self, run_id: str) -> bool:
        return run_id in self._open

    def _at_exit(self) -> None:
        has_failed = hasattr(sys, "last_traceback") or bool(shared_agent().slot.exited_in_this_step)
        for run_id in list(self._open):
            self._ended(run_id, has_failed=has_failed)

    def _ended(self, run_id: str, *, has_failed: bool) -> None:
        opened = self._open.pop(run_id, None)
        if opened is None or opened.pid != os.getpid():
            return
        slot = shared_agent().slot
        if has_failed or slot.stop_requested or slot.sigterms or slot.oom_fresh:
            return
        with contextlib.suppress(OSError):  # a full disk must not fail a program that has done its work
            opened.records.write(replace(opened.run, complete=True))
