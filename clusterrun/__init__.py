"""Keeps PyTorch training alive on SLURM clusters."""

from __future__ import annotations

import importlib

_HOMES = {
    "beat": "clusterrun.probe.program",
    "phase": "clusterrun.probe.program",
    "BadInput": "clusterrun.errors",
    "RunStatus": "clusterrun.runs.journal.status",
    "State": "clusterrun.records.state",
    **dict.fromkeys(("submit", "sweep", "status", "statuses", "follow", "wait", "cancel", "resume"), "clusterrun.api"),
}

TYPE_CHECKING = False  # importing typing costs more than the rest of this file
if TYPE_CHECKING:
    from clusterrun.api import cancel as cancel
    from clusterrun.api import follow as follow
    from clusterrun.api import resume as resume
    from clusterrun.api import status as status
    from clusterrun.api import statuses as statuses
    from clusterrun.api import submit as submit
    from clusterrun.api import sweep as sweep
    from clusterrun.api import wait as wait
    from clusterrun.errors import BadInput as BadInput
    from clusterrun.probe.program import beat as beat
    from clusterrun.probe.program import phase as phase
    from clusterrun.records.state import State as State
    from clusterrun.runs.journal.status import RunStatus as RunStatus
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'clusterrun' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
