"""A thread that stands by for one job. Started when memory has run out, a thread may die before it runs a line."""

from __future__ import annotations

import threading
from collections.abc import Callable

from clusterrun.probe.side_threads import SideThread


class Standby:
    def __init__(self, job: Callable[[], None]) -> None:
        self._job: Callable[[], None] | None = job
        self._failure: Exception | None = None
        self._called = threading.Event()
        self._done = threading.Event()
        SideThread(self._wait)

    def run(self, timeout_seconds: float) -> str | None:
        """Why the job failed, or None. Dead storage or a stuck GPU holds the caller up no longer than the timeout."""
        self._called.set()
        if not self._done.wait(timeout_seconds):
            return f"it took more than {timeout_seconds:g} s"
        return None if self._failure is None else str(self._failure) or type(self._failure).__name__

    def dismiss(self) -> None:
        self._job = None
        self._called.set()

    def _wait(self, thread: SideThread) -> None:
        thread.rest(self._called.wait)
        try:
            if self._job is not None:
                self._job()
        except Exception as failure:
            self._failure = failure
        finally:
            self._done.set()
