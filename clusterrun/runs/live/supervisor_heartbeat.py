"""Shows followers that the supervisor lives, also while it stages, rescues or waits, so that they needn't ask SLURM."""

from __future__ import annotations

import contextlib
import threading
import time

from clusterrun.runs.layout import RunDir

PERIOD_SECONDS = 2.0


def start_beating(run: RunDir) -> None:
    def beat() -> None:
        while True:
            with contextlib.suppress(OSError):
                run.supervisor_heartbeat.write_text(f"{time.time():.3f}")
            time.sleep(PERIOD_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


def last_beat(run: RunDir) -> str:
    """Text that changes with each beat. It means nothing else."""
    try:
        return run.supervisor_heartbeat.read_text()
    except OSError:
        return ""
