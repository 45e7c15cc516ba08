"""`python -m clusterrun.watchdog.idle_setup RUN_DIR SECONDS PID`: ends a run whose `setup` idles for that long.

The job's script, whose process that is, starts it in the background where the site has a `max_idle`. It exits once the
script has become the supervisor.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from pathlib import Path

import psutil

from clusterrun.rules import lifecycle
from clusterrun.rules.diagnosis.slurm_log import OWN_LINE
from clusterrun.rules.stalls.idleness import IdleWatch, WorkReport, idle_lines
from clusterrun.runs.abandoned import abandoned_outcome
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.watchdog import restarter
from clusterrun.worker import tree
from clusterrun.worker.idleness import LOOK_SECONDS, WorkMeter

_SUPERVISION = {"clusterrun.watchdog", restarter.__file__}
_OUR_HELPERS = {"clusterrun.watchdog.setup_usage", "clusterrun.watchdog.idle_setup"}


def watch_setup(run: RunDir, limit_seconds: float, script: psutil.Process) -> None:
    meter = WorkMeter()
    watch = IdleWatch(1, limit_seconds, time.monotonic())
    for tick in itertools.count():
        if not tree.is_alive(script) or _runs(script, _SUPERVISION):
            return
        processes = _started_by(script)
        if watch.is_past_the_limit(time.monotonic(), {0: WorkReport(tick, meter.busy_ticks([script, *processes]))}):
            _end_the_run(run, limit_seconds)
            script.terminate()  # so that its EXIT trap runs, once the command that it waits for has gone
            tree.kill(processes)
            return
        time.sleep(LOOK_SECONDS)


def _started_by(script: psutil.Process) -> list[psutil.Process]:
    """Its descendants, and what it has left running in the background of a subshell."""
    found = set(tree.descendants(script.pid))
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if process != script and os.getpgid(process.pid) == script.pid:
                found.add(process)
    return [process for process in found if not _runs(process, _OUR_HELPERS)]


def _runs(process: psutil.Process, programs: set[str]) -> bool:
    with contextlib.suppress(psutil.Error):
        return not programs.isdisjoint(process.cmdline())
    return False


def _end_the_run(run: RunDir, limit_seconds: float) -> None:
    why = idle_lines("setup", limit_seconds)
    journal = Journal(run)
    with journal.locked():
        status = journal.status()
        if not status.life.is_over:
            journal.append(lifecycle.end_run(status.life, why, abandoned_outcome(status, why.cause)))
    print(f"{OWN_LINE}The run stops: {why.summary}.", flush=True)


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        watch_setup(RunDir(Path(sys.argv[1])), float(sys.argv[2]), psutil.Process(int(sys.argv[3])))
