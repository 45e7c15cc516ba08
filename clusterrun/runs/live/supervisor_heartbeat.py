"""Shows followers that the supervisor lives, also while it stages, rescues or waits, so that they needn't ask SLURM."""

from __future__ import annotations

import contextlib
import threading
import time

from clusterrun.runs.layout import RunDir

PERIOD_SECONDS = 2.0


def start_pulse(run: RunDir) -> None:
    def beat() -> None:
        while True:
            with contextlib.suppress(OSError):
                (run.path / "pulse").write_text(f"{time.time():.3f}")
            time.sleep(PERIOD_SECONDS)

    threading.Thread(target=beat, daemon=True).start()


def read_pulse(run: RunDir) -> str:
    """Means nothing but that it changes."""
    try:
        return (run.path / "pulse").read_text()
    except OSError:
        return ""
