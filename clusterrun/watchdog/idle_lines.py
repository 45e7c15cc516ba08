"""Holds `stage`, `before` and `after` to the site's `max_idle`. `idle_setup.py` does that for `setup`."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Sequence

from clusterrun.interpreter import own_python
from clusterrun.records.attempt import Diagnosis
from clusterrun.rules.stalls.idleness import IdleWatch, WorkReport, idle_lines
from clusterrun.runs.files import build, read_json
from clusterrun.runs.layout import RunDir
from clusterrun.worker.idleness import LOOK_SECONDS


class IdleLines:
    """For one start of the lines under a job's `key`. With no `limit_seconds`, it changes nothing."""

    def __init__(self, key: str, run: RunDir, nodes: int, limit_seconds: float | None) -> None:
        self._key = key
        self._folder = run.work_reports
        self._limit_seconds = limit_seconds
        self._watch = IdleWatch(nodes, limit_seconds or 0, time.monotonic())
        self._next_look = 0.0

    def measured(self, argv: Sequence[str]) -> list[str]:
        """The command to start in place of `argv`."""
        if self._limit_seconds is None:
            return list(argv)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(exist_ok=True)
        return [*own_python(in_workdir=True), "-m", "clusterrun.worker.idleness", str(self._folder), *argv]

    def obstacle(self) -> Diagnosis | None:
        now = time.monotonic()
        if self._limit_seconds is None or now < self._next_look:
            return None
        self._next_look = now + LOOK_SECONDS
        reports = {}
        with contextlib.suppress(OSError, ValueError):  # what can't be read is missing, and so unknown
            for path in self._folder.glob("[0-9]*.json"):
                reports[int(path.stem)] = build(WorkReport, read_json(path))
        return idle_lines(self._key, self._limit_seconds) if self._watch.is_past_the_limit(now, reports) else None
