"""Follows runs from outside, as `wait` does, without burdening the controller."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from clusterrun.backends.errors import SchedulerError
from clusterrun.control.lookup import Queues, find_job
from clusterrun.control.reconcile import current_statuses
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.supervisor_heartbeat import PERIOD_SECONDS, last_beat

_POLL_SECONDS = 0.2
_SECONDS_PER_RUN = 0.02  # bounds the reads a second, however many runs there are
_FIRST_DOUBT_SECONDS = 3.0
_MISSED_BEATS = 4
_LONGEST_DOUBT_SECONDS = 60.0
_EXIT_PAUSES = (0.2, 0.3, 0.5, 1, 2, 4)


class _Followed:
    """One run. Its supervisor's signs of life are read from its folder; the queue is asked only when they stop."""

    def __init__(self, run: RunDir) -> None:
        self.run = run
        self._journal = Journal(run)
        self._journal.changed()
        self.status = self._journal.status()
        self._sign_of_life = self._read_sign_of_life()
        self._patience = _FIRST_DOUBT_SECONDS
        self._reset_patience()

    def look(self) -> None:
        if self._journal.changed():
            self.status = self._journal.status()
        before = self._sign_of_life
        self._sign_of_life = self._read_sign_of_life()
        if self._sign_of_life != before:
            if self.status.reason:  # what the queue said, such as "suspended", holds no longer
                self.status = self._journal.status()
            self._reset_patience()

    def in_doubt(self) -> bool:
        return time.monotonic() >= self._ask_at

    def learn(self, status: RunStatus) -> None:
        """Take the queue's answer, and wait longer before the next question."""
        self.status = status
        self._patience = min(1.5 * self._patience, _LONGEST_DOUBT_SECONDS)
        self._ask_at = time.monotonic() + self._patience

    def _read_sign_of_life(self) -> tuple[int, str]:
        return len(self.status.history), last_beat(self.run)

    def _reset_patience(self) -> None:
        self._patience = _FIRST_DOUBT_SECONDS
        silence = _MISSED_BEATS * PERIOD_SECONDS if self.status.life.is_supervised else self._patience
        self._ask_at = time.monotonic() + silence


def follow(run: RunDir) -> Iterator[RunStatus]:
    """The status a few times a second, the last one final. SLURM is asked only while the supervisor is silent."""
    return (status for (status,) in follow_all([run]))


def follow_all(runs: Sequence[RunDir]) -> Iterator[list[RunStatus]]:
    """Like `follow`, until all have ended. One call to SLURM serves them all."""
    followed = [_Followed(run) for run in runs]
    last_to_end: list[_Followed] = []
    while live := [each for each in followed if not each.status.state.final]:
        yield [each.status for each in followed]
        time.sleep(max(_POLL_SECONDS, _SECONDS_PER_RUN * len(live)))
        for each in live:
            each.look()
        ask_slurm = any(each.in_doubt() and not each.status.local for each in live)
        asked = [each for each in live if each.status.local or ask_slurm]
        for each, status in zip(asked, current_statuses(each.run for each in asked), strict=True):
            each.learn(status)
        last_to_end = live
    if last_to_end:
        _let_the_jobs_leave(last_to_end)
    yield [each.status for each in followed]


def _let_the_jobs_leave(followed: Sequence[_Followed]) -> None:
    """The journal's last entry comes a moment before the job's end, and a script that waited counts on both."""
    with_our_jobs = [each.status for each in followed if not each.status.in_own_job]  # the user's own may go on
    with contextlib.suppress(SchedulerError):
        for pause in _EXIT_PAUSES:
            queues = Queues()
            jobs = (find_job(status, queues.of(status)) for status in with_our_jobs)
            if all(job is None or job.over for job in jobs):
                break
            time.sleep(pause)
    for each in followed:
        each.look()
