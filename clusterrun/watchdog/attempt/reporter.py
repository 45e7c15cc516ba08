"""Keeps people informed of a live attempt. Nothing here decides anything, and no failure here harms the job."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from clusterrun.probe.measurements import NONE
from clusterrun.probe.stacks.activity import Activity
from clusterrun.records import events
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.observing import observe
from clusterrun.rules.progress import highest
from clusterrun.rules.ranks import quit_on_sigterm
from clusterrun.rules.stalls.deadlines import Verdict
from clusterrun.runs.journal.status_text import LOADING_SECONDS, NO_CHECKPOINT
from clusterrun.runs.layout import AttemptDir
from clusterrun.runs.live.progress import Progress, write_progress
from clusterrun.runs.live.timing import total_milliseconds
from clusterrun.runs.usage.idle_meter import IdleMeter
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.owned_journal import OwnedJournal

_WRITE_SECONDS = 1.0
_RATE_WINDOW = 60  # writes
_HISTORY_GROWTH = 1 / 200  # so a month's history has some two thousand points
_MOST_NOTES = 50


class Reporter:
    def __init__(
        self, attempt: AttemptDir, journal: OwnedJournal, watch: AllocationWatch, saves_nothing: Callable[[], bool]
    ) -> None:
        self._saves_nothing = saves_nothing
        self._attempt = attempt
        self._journal = journal
        self._watch = watch
        self._told: set[str] = set()
        self._idle_meter = IdleMeter()
        self._recent = collections.deque[tuple[float, int]](maxlen=_RATE_WINDOW)
        self._write_at = 0.0
        self._keep_at = 0.0  # when the next point goes into the history
        self._steps = 0
        self._saves: tuple[int, int] | None = None  # their count, and the step of the last
        self.first_step_at: float | None = None
        self._stepped_at = 0.0
        self._safe_at = 0.0

    def go_on_from(self, history: Sequence[Progress], last: Progress, notes: Iterable[str]) -> None:
        """Take up what an earlier supervisor had reported of this attempt."""
        self._told.update(notes)
        self._idle_meter.go_on_from(last)
        self._steps = last.steps
        self.first_step_at = next((point.seconds for point in [*history, last] if point.steps), None)
        self._stepped_at = last.seconds - last.stalled_seconds
        self._safe_at = last.seconds - last.unsaved_seconds

    def update(self, now: float, ranks: Sequence[Heartbeat], verdict: Verdict, *, last: bool = False) -> None:
        self._follow(now, ranks)
        if now < self._write_at and not last:
            return
        self._write_at = now + _WRITE_SECONDS
        keep = last or now >= self._keep_at
        if keep:
            self._keep_at = now * (1 + _HISTORY_GROWTH)
        progress = self._idle_meter.measure(self._progress(now, ranks, verdict), ranks)
        try:
            write_progress(self._attempt, progress, keep=keep)
        except OSError as error:
            self._journal.disk_reserve.give_up_after(error)
        for text in _remarks(ranks, verdict, progress):
            if text not in self._told and len(self._told) < _MOST_NOTES:
                if not self._journal.remark(events.Note(text)):
                    return  # it is tried again next time
                self._told.add(text)

    def unsaved_seconds(self, now: float) -> float:
        """The time since the last step that a checkpoint holds."""
        return now - max(self._safe_at, self.first_step_at or 0.0)

    def _follow(self, now: float, ranks: Sequence[Heartbeat]) -> None:
        steps = max((rank.steps for rank in ranks), default=0)
        if steps > self._steps:
            self._steps = steps
            self._stepped_at = now
            self.first_step_at = self.first_step_at or now
        saves = sum(rank.saves for rank in ranks), max((rank.saved_position for rank in ranks), default=-1)
        if self._saves not in (None, saves):
            self._safe_at = self._stepped_at
        self._saves = saves

    def _progress(self, now: float, ranks: Sequence[Heartbeat], verdict: Verdict) -> Progress:
        rate = None
        if self._steps:
            self._recent.append((now, self._steps))
            then, steps_then = self._recent[0]
            rate = (self._steps - steps_then) / (now - then) if now > then else None
        left = self._watch.seconds_left()
        totals = total_milliseconds(ranks) or [(0, 0, 0, 0)]
        data_ms, compute_ms, waiting_ms, other_ms = (sum(part) // len(totals) for part in zip(*totals, strict=True))
        seen = observe(ranks)
        return Progress(
            time=round(time.time(), 3),
            seconds=round(now, 2),
            steps=self._steps,
            position=highest(rank.position for rank in ranks),
            total_position=highest(rank.total_position for rank in ranks),
            resumed_position=highest(rank.resumed_position for rank in ranks),
            saved_position=highest(rank.saved_position for rank in ranks),
            steps_per_second=rate,
            stalled_seconds=round(verdict.stalled_seconds, 1),
            quiet_seconds=round(verdict.quiet_seconds, 1),
            unsaved_seconds=round(self.unsaved_seconds(now), 1),
            deadline=verdict.limit.name,
            deadline_seconds=verdict.limit.seconds if math.isfinite(verdict.limit.seconds) else None,
            unseen=any(rank.activity is Activity.UNSEEN for rank in ranks),
            observed_batch_size=seen.batches.samples or None,
            observed_accumulation=seen.batches.passes_in_a_step or None,
            caught_ooms=seen.caught_ooms,
            lost_batches=seen.lost_batches,
            no_checkpoint_in_sight=self._watch.half_is_over() and self._saves_nothing(),
            memory_bytes=max((rank.memory_bytes for rank in ranks), default=0),
            children_bytes=max((rank.children_bytes for rank in ranks), default=0),
            gpu_memory_bytes=max((rank.gpu_memory_bytes for rank in ranks), default=0),
            allocation_seconds_left=round(left) if math.isfinite(left) else None,
            data_ms=data_ms,
            compute_ms=compute_ms,
            waiting_ms=waiting_ms,
            other_ms=other_ms,
            metrics=next((rank.metrics for rank in ranks if rank.metrics), {}),
        )


def _remarks(ranks: Sequence[Heartbeat], verdict: Verdict, progress: Progress) -> Iterator[str]:
    if progress.no_checkpoint_in_sight:
        yield NO_CHECKPOINT
    for rank in ranks:
        yield from rank.notes
        never_seen = rank.activity is Activity.UNSEEN and not rank.pid
        if rank.exit_code == 0 and rank.steps_since_sigterm != NONE and not quit_on_sigterm(rank):
            yield (
                f"The program handled a SIGTERM from outside, made {rank.steps_since_sigterm} more steps, and exited "
                "with status 0. Whether it had finished its work is not known."
            )
        if never_seen and verdict.stalled_seconds > LOADING_SECONDS:
            yield "The probe can't see the program (it has not imported torch), so a hang in it goes unnoticed."
        if rank.activity is Activity.DATA and rank.loader_workers > rank.cpus > 0 and rank.data_ms > 10_000:
            yield (
                f"A loader has {rank.loader_workers} workers on {rank.cpus} CPU(s), and training waits for it. "
                "That is slow, not hung; resources.cpus_per_task may help."
            )
