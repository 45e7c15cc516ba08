"""An allocation's time outside its attempts, by reason.

It is kept in the run directory, since several processes carry it on: the one that reports on `setup`, and then each
supervisor. All run on the allocation's first node, so they share that node's uptime as their clock.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from clusterrun.errors import BadInput
from clusterrun.runs.files import build, read_json, write_json
from clusterrun.runs.layout import RunDir

PERIOD_SECONDS = 60.0  # between two writes of a live file


@dataclass(frozen=True)
class Ledger:
    script: str  # tells this start of the job's script from any other
    token: str  # names the allocation's files in `usage_dir`
    began_at: float
    reason: str | None  # what the time goes on now; None during an attempt
    reason_since: float
    seconds: dict[str, float] = field(default_factory=dict)  # by reason, up to `reason_since`
    published_at: float | None = None

    def turned_to(self, reason: str | None, now: float) -> Ledger:
        seconds = dict(self.seconds)
        if self.reason:
            seconds[self.reason] = round(seconds.get(self.reason, 0.0) + max(0.0, now - self.reason_since), 2)
        return replace(self, reason=reason, reason_since=now, seconds=seconds)

    def seconds_until_due(self, now: float) -> float:
        """How long it is until the live file may be written again."""
        last = -math.inf if self.published_at is None else self.published_at
        return max(0.0, last + PERIOD_SECONDS - now)


def uptime() -> float:
    """A monotonic clock that the job's script can read too."""
    return float(Path("/proc/uptime").read_text().split()[0])


def read_ledger(run: RunDir) -> Ledger | None:
    try:
        return build(Ledger, read_json(run.usage_ledger))
    except (OSError, ValueError, TypeError, BadInput):
        return None


def write_ledger(run: RunDir, ledger: Ledger) -> None:
    with contextlib.suppress(OSError):
        write_json(run.usage_ledger, asdict(ledger))
