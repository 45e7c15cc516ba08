"""Follow runs from outside, as `wait` does, without burdening the controller."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from clusterrun.backends.slurm.commands import SlurmError
from clusterrun.control.reconcile import current_statuses, with_queues
from clusterrun.records.attempt import State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.supervisor_heartbeat import PERIOD_SECONDS, read_pulse

_POLL_SECONDS = 0.2
_SECONDS_PER_RUN = 0.02  # bounds the reads a second, however many runs there are
_FIRST_DOUBT_SECONDS = 3.0
_MISSED_PULSES = 4
_LONGEST_DOUBT_SECONDS = 60.0
_EXIT_PAUSES = (0.2, 0.3, 0.5, 1, 2, 4)


class _Trail:
    """One run, and when its silence will be reason enough to ask the queue."""

    def __init__(self, run: RunDir) -> None:
        self.run, self._journal = run, Journal(run)
        self._journal.changed()
        self.status = self._journal.status()
        self._sign_of_life = len(self.status.events), read_pulse(run)
        self._patience, self._ask_at = _FIRST_DOUBT_SECONDS, 0.0
        self._trust()

    def look(self) -> None:
        if self._journal.changed():
            self.status = self._journal.status()
        before, self._sign_of_life = self._sign_of_life, (len(self.status.events), read_pulse(self.run))
        if self._sign_of_life != before:
            if self.status.reason:  # what the queue said, such as "suspended", holds no longer
                self.status = self._journal.status()
            self._trust()

    def in_doubt(self) -> bool:
        return time.monotonic() >= self._ask_at

    def learn(self, status: RunStatus) -> None:
        self.status = status
        self._patience = min(1.5 * self._patience, _LONGEST_DOUBT_SECONDS)
        self._ask_at = time.monotonic() + self._patience

    def _trust(self) -> None:
        self._patience = _FIRST_DOUBT_SECONDS
        supervised = self.status.state is State.RUNNING
        self._ask_at = time.monotonic() + (_MISSED_PULSES * PERIOD_SECONDS if supervised else self._patience)


def follow(run: RunDir) -> Iterator[RunStatus]:
    """The status a few times a second, the last one final. SLURM is asked only while the supervisor is silent."""
    return (status for (status,) in follow_all([run]))


def follow_all(runs: Sequence[RunDir]) -> Iterator[list[RunStatus]]:
    """Like `follow`, until all have ended. One call to SLURM serves them all."""
    trails = [_Trail(run) for run in runs]
    last_to_end: list[_Trail] = []
    while live := [trail for trail in trails if not trail.status.state.final]:
        yield [trail.status for trail in trails]
        time.sleep(max(_POLL_SECONDS, _SECONDS_PER_RUN * len(live)))
        for trail in live:
            trail.look()
        ask_slurm = any(trail.in_doubt() and not trail.status.local for trail in live)
        asked = [trail for trail in live if trail.status.local or ask_slurm]
        for trail, status in zip(asked, current_statuses(trail.run for trail in asked), strict=True):
            trail.learn(status)
        last_to_end = live
    if last_to_end:
        _let_the_jobs_leave(last_to_end)
    yield [trail.status for trail in trails]


def _let_the_jobs_leave(trails: Sequence[_Trail]) -> None:
    """The journal's last entry comes a moment before the job's end, and a script that waited counts on both."""
    with contextlib.suppress(SlurmError):
        for pause in _EXIT_PAUSES:
            asked = with_queues([trail.status for trail in trails])
            jobs = (queue.job(run.job_id, RunDir(run.run_dir)) for run, queue in asked if run.job_id)
            if all(job is None or job.over for job in jobs):
                break
            time.sleep(pause)
    for trail in trails:
        trail.look()
