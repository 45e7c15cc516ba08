"""Keeps the site's `usage_dir` up to date for a supervisor.

It hears the journal's events, and does all its reading and writing on a side thread. So a folder that is slow, full or
gone costs the run nothing, but for a wait of two seconds at most once the supervisor has finished.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from pathlib import Path

from clusterrun.records import events
from clusterrun.records.events import Event
from clusterrun.records.idling import Reason
from clusterrun.rules.diagnosis.slurm_log import OWN_LINE
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.progress import read_progress
from clusterrun.runs.usage.formats import SUMMARY, OpenAttempt
from clusterrun.runs.usage.summaries import so_far, summarise
from clusterrun.runs.usage.writing import PATIENCE_SECONDS, dated_name, publish
from clusterrun.spec.plan import Site
from clusterrun.watchdog.allocation_watch import AllocationWatch
from clusterrun.watchdog.usage_report import UsageReport

_TURN_SECONDS = 0.5
_STALE_SECONDS = 15  # the progress is written every second, for as long as an attempt is watched


def start_recording(site: Site, run: RunDir, watch: AllocationWatch) -> UsageRecorder | None:
    """None where the site has no `usage_dir`, or the recorder can't start, which is no reason to give up a run."""
    if site.usage_dir is None:
        return None
    try:
        return UsageRecorder(site.usage_dir, site.partition_name, run, watch)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"{OWN_LINE}Nothing is reported to the site's usage_dir: {error}", flush=True)
        return None


class UsageRecorder:
    def __init__(self, usage_dir: Path, partition: str | None, run: RunDir, watch: AllocationWatch) -> None:
        self._usage_dir = usage_dir
        self._run = run
        self._watch = watch
        status = Journal(run).status()
        self._report = UsageReport(usage_dir, status, partition, watch.allocation.nodes)
        # A supervisor that is started again finds the ledger in the middle of its predecessor's attempt.
        takes_over = status.open_attempt is not None and self._report.reason is None
        self._attempt = len(status.attempts) if takes_over else None
        self._has_failed = False  # the open attempt, or else the last one in this allocation
        self._lock = threading.Lock()  # never held while storage is used
        self._report.turn_to(None if takes_over else Reason.STARTUP)
        self._news = queue.SimpleQueue[Event | None]()  # None says that the supervisor has finished
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def hear(self, event: Event) -> None:
        with self._lock:
            match event:
                case events.PhaseStarted():
                    self._report.turn_to(Reason(event.name))
                case events.PhaseEnded():
                    self._report.turn_to(Reason.STARTUP)
                case events.AttemptStarted():
                    self._attempt = event.number
                    self._has_failed = False
                    self._report.turn_to(None)
                case events.Diagnosed():
                    self._has_failed = True
                case events.AttemptEnded() if self._attempt:  # and not one that an earlier allocation left open
                    self._attempt = None
                    self._report.turn_to(Reason.RECOVERY if event.diagnosis else None)
        self._news.put(event)

    def close(self) -> None:
        self._news.put(None)
        self._thread.join(PATIENCE_SECONDS)

    def _work(self) -> None:
        while True:
            with contextlib.suppress(Exception):  # queue.Empty, as a rule
                if not self._take_up(self._news.get(timeout=_TURN_SECONDS)):
                    break
            with contextlib.suppress(Exception):
                self._follow_stage()
                if self._news.empty() and not self._report.seconds_until_due():
                    self._report.publish_live(*self._open_attempt())
        with contextlib.suppress(Exception):
            self._report.publish_end(self._open_attempt()[0])

    def _take_up(self, event: Event | None) -> bool:
        """Whether more events may follow."""
        if isinstance(event, events.AttemptEnded):
            attempt = Journal(self._run).status().attempts[event.number - 1]
            progress = read_progress(self._run.attempt(event.number))
            summary = summarise(self._report.run_id, self._report.partition, attempt, progress)
            publish(self._usage_dir / dated_name(SUMMARY), summary)
        if isinstance(event, events.AttemptStarted | events.AttemptEnded | events.PhaseStarted | events.PhaseEnded):
            self._report.save()
        return event is not None

    def _follow_stage(self) -> None:
        """`stage` leaves no event in the journal."""
        with self._lock:
            if self._watch.staging and self._report.reason == Reason.STARTUP:
                self._report.turn_to(Reason.STAGE)
            elif not self._watch.staging and self._report.reason == Reason.STAGE:
                self._report.turn_to(Reason.STARTUP)

    def _open_attempt(self) -> tuple[OpenAttempt | None, str]:
        """The attempt that is running, if any, and why it idles."""
        if (number := self._attempt) is None:
            return None, Reason.UNKNOWN
        progress = read_progress(self._run.attempt(number))
        if progress is None:
            return so_far(number, None, 0), Reason.STARTUP
        age_seconds = max(0.0, time.time() - progress.time)  # both by this node's clock
        reason = progress.idle_reason
        if age_seconds > _STALE_SECONDS:
            reason = Reason.RECOVERY if self._has_failed else Reason.UNKNOWN
        return so_far(number, progress, age_seconds), reason
