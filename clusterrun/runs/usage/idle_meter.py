"""Tells from an attempt's heartbeats how busy its GPUs are, and why they idle. Pure. Nothing acts on its findings.

Until the first step the time is start-up. From then on it is cut into windows, which `windows.py` judges one by one, so
that a reason describes the last half minute and not the whole attempt. A standstill, in which no rank steps or works,
ends the window and is counted whole: the probe's samples of it would only make the stuck rank look like a straggler.
"""

from __future__ import annotations

import statistics
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.idling import Reason
from clusterrun.runs.live.progress import Progress
from clusterrun.runs.usage.windows import Moment, Window, judge

_WINDOW_SECONDS = 30
_SHORTEST_WINDOW_SECONDS = 10  # a younger one says too little, and the one before it gives the reason
_LEAST_PAUSE_SECONDS = 10
_STEPS_IN_A_PAUSE = 3
_QUIET_SECONDS = 2  # heartbeats come once a second, so less than this is no quiet
_IMPORT_SECONDS = 60  # for this long, a program that the probe can't see is taken to be on its way to `import torch`


class IdleMeter:
    def __init__(self) -> None:
        self._now = Moment()
        self._recent_percents = deque[float](maxlen=_WINDOW_SECONDS)
        self._measured_seconds = 0.0
        self._busy_seconds = 0.0

        self._steps = 0
        self._stepped_at = 0.0
        self._first_seen: tuple[float, int] | None = None  # the first time with a step, and the count by then

        self._wasted = Counter[str]()  # seconds, up to `_counted_until`
        self._counted_until = 0.0
        self._window_start: Moment | None = None  # None while the job does not train
        self._last_movement = self._now
        self._last_window: Window | None = None

    def go_on_from(self, last: Progress) -> None:
        """Take up what an earlier supervisor had counted."""
        self._now = Moment(last.seconds)
        self._measured_seconds = last.gpu_measured_seconds
        self._busy_seconds = last.gpu_measured_seconds * (last.gpu_mean_percent or 0) / 100
        self._steps = last.steps
        self._stepped_at = last.seconds - (last.seconds_since_step or 0)
        self._wasted.update(last.idle_seconds)
        self._counted_until = last.seconds

    def measure(self, progress: Progress, ranks: Sequence[Heartbeat]) -> Progress:
        """`progress`, with its fields about idling filled in. To be called about once a second."""
        self._read_gpus(progress.seconds, ranks)
        self._follow_steps(progress.steps)
        reason = self._why_not_training(progress.quiet_seconds)
        wasted = self._wasted
        if reason is None:
            window = self._open_window(progress.quiet_seconds)
            reason = self._reason_in(window, progress.quiet_seconds)
            wasted = self._wasted + window.wasted_seconds
        recent = self._recent_percents
        mean_percent = 100 * self._busy_seconds / self._measured_seconds if self._measured_seconds else None
        return replace(
            progress,
            seconds_since_step=round(self._now.at - self._stepped_at, 1) if self._steps else None,
            idle_reason=reason,
            idle_seconds={str(reason): round(seconds, 1) for reason, seconds in wasted.items()},
            gpu_percent=round(statistics.fmean(recent), 1) if recent else None,
            gpu_mean_percent=None if mean_percent is None else round(mean_percent, 2),
            gpu_measured_seconds=round(self._measured_seconds, 1),
        )

    def _read_gpus(self, now: float, ranks: Sequence[Heartbeat]) -> None:
        # By GPU, since the ranks of one node report the same ones.
        percents = {(rank.node, index): percent for rank in ranks for index, percent in rank.gpu_percents}
        readings = Counter(self._now.readings)
        readings.update(percents.keys())
        percent_sums = Counter(self._now.percent_sums)
        percent_sums.update(percents)
        if percents:
            mean = statistics.fmean(percents.values())
            self._recent_percents.append(mean)
            self._measured_seconds += now - self._now.at
            self._busy_seconds += (now - self._now.at) * mean / 100
        else:
            self._recent_percents.clear()
        self._now = Moment(now, tuple(ranks), readings, percent_sums)

    def _follow_steps(self, steps: int) -> None:
        if steps > self._steps:
            if not self._steps:
                self._count_until_now(Reason.STARTUP)
            self._steps = steps
            self._stepped_at = self._now.at
        if steps and self._first_seen is None:
            self._first_seen = self._stepped_at, steps

    def _why_not_training(self, quiet_seconds: float) -> Reason | None:
        """None while the job trains. Otherwise its time up to now is counted, as far as the reason is known."""
        ranks = self._now.ranks
        if not self._steps:
            if any(rank.pid for rank in ranks):  # the probe is in the program
                self._count_until_now(Reason.STARTUP)
                return Reason.STARTUP
            return Reason.STARTUP if self._now.at < _IMPORT_SECONDS else Reason.UNKNOWN
        if any(rank.activity is Activity.UNSEEN for rank in ranks):  # the script has gone on to another program
            self._close_window(self._last_movement)
            self._counted_until = self._now.at
            return Reason.UNKNOWN
        if quiet_seconds > self._pause_seconds():
            self._close_window(self._last_movement)
            self._last_window = None
            reason = Reason.DATA_WAIT if any(rank.activity is Activity.DATA for rank in ranks) else Reason.STALL
            self._count_until_now(reason)
            return reason
        return None

    def _open_window(self, quiet_seconds: float) -> Window:
        """The window up to now. One that is full is closed first, unless a standstill may have begun in it."""
        if self._window_start and quiet_seconds < _QUIET_SECONDS:
            self._last_movement = self._now
            if self._now.at - self._window_start.at >= _WINDOW_SECONDS:
                self._close_window(self._now)
        if self._window_start is None:
            self._window_start = self._last_movement = self._now
        return judge(self._window_start, self._now)

    def _reason_in(self, window: Window, quiet_seconds: float) -> Reason:
        if window.seconds < _SHORTEST_WINDOW_SECONDS and self._last_window:
            window = self._last_window
        pauses = self._now.at - self._stepped_at > self._pause_seconds()
        if pauses and quiet_seconds < _QUIET_SECONDS and window.reason in (Reason.NONE, Reason.UNKNOWN):
            return Reason.OTHER_WORK
        return window.reason

    def _close_window(self, end: Moment) -> None:
        if self._window_start:
            self._last_window = judge(self._window_start, end)
            self._wasted += self._last_window.wasted_seconds
            self._counted_until = end.at
            self._window_start = None

    def _count_until_now(self, reason: Reason) -> None:
        self._wasted.update({reason: self._now.at - self._counted_until})
        self._counted_until = self._now.at

    def _pause_seconds(self) -> float:
        """How long a gap must be to be more than a slow step."""
        assert self._first_seen
        first_at, steps_by_then = self._first_seen
        if self._steps == steps_by_then:  # all that is known of a step's length is that start-up held one
            return max(_LEAST_PAUSE_SECONDS, first_at / steps_by_then)
        step_seconds = (self._stepped_at - first_at) / (self._steps - steps_by_then)
        return max(_LEAST_PAUSE_SECONDS, _STEPS_IN_A_PAUSE * step_seconds)
