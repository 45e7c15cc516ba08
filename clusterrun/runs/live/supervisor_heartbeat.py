"""Shows followers that the supervisor lives, also while it stages, rescues or waits, so that they needn't ask SLURM."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence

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


def still_beating(runs: Sequence[RunDir]) -> set[RunDir]:
    """Those whose supervisor shows a sign of life within the next few seconds."""
    silent = {run: beat for run in runs if (beat := last_beat(run))}
    beating: set[RunDir] = set()
    give_up = time.monotonic() + 2 * PERIOD_SECONDS
    while len(beating) < len(silent) and time.monotonic() < give_up:
        time.sleep(0.2)
        beating |= {run for run, beat in silent.items() if last_beat(run) != beat}
    return beating
