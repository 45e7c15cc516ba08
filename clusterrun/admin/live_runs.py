"""The runs that hold GPUs now, from their live files."""

from collections.abc import Iterable
from dataclasses import dataclass

from clusterrun.admin.usage_totals import DEFAULT_PARTITION
from clusterrun.records.idling import Reason
from clusterrun.runs.usage.formats import Holding
from clusterrun.runs.usage.reading import Filed

SILENT_SECONDS = 300  # five reports are missing
FORGOTTEN_SECONDS = 3600

_REASONS = {reason.value: reason for reason in Reason}


@dataclass(frozen=True)
class LiveRun:
    user: str
    job_id: str
    partition: str
    nodes: tuple[str, ...]
    gpus: int
    # These four are as of its last report.
    seconds_held: float
    utilisation: float | None  # in percent
    seconds_since_step: float | None
    reason: Reason
    report_age_seconds: float
    silent: bool  # it has stopped reporting, so it has probably died

    @property
    def idle_gpus(self) -> float:
        """A rough count, to sort by. A GPU that spins in a collective looks busy, so the reason counts for more."""
        if self.reason is Reason.NONE:
            return 0
        if self.utilisation is None or self.reason in (Reason.STALL, Reason.STRAGGLER):
            return self.gpus
        return self.gpus * (1 - self.utilisation / 100)


def live_runs(files: Iterable[Filed[Holding]], now: float) -> list[LiveRun]:
    """Those with the most idle GPUs first, and the silent ones last. `now` is by the clock that dates the files."""
    # A run has one allocation at a time. An older file is from one that was killed.
    recent = (each for each in files if abs(now - each.written_at) < FORGOTTEN_SECONDS)
    latest = {(each.user, each.content.run_id): each for each in sorted(recent, key=lambda each: each.written_at)}
    runs = [_live_run(each.user, each.content, now - each.written_at) for each in latest.values()]
    return sorted(runs, key=lambda run: (run.silent, -run.idle_gpus, run.user, run.job_id))


def _live_run(user: str, holding: Holding, age_seconds: float) -> LiveRun:
    silent = abs(age_seconds) > SILENT_SECONDS
    attempt = None if silent else holding.attempt
    return LiveRun(
        user,
        holding.job_id,
        holding.partition or DEFAULT_PARTITION,
        holding.nodes,
        holding.gpus,
        seconds_held=holding.seconds,
        utilisation=attempt.utilisation_now if attempt else None,
        seconds_since_step=attempt.seconds_since_step if attempt else None,
        reason=Reason.UNKNOWN if silent else _REASONS.get(holding.reason, Reason.UNKNOWN),
        report_age_seconds=round(max(0.0, age_seconds), 1),
        silent=silent,
    )
