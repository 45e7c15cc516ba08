"""The supervisor's hold on a run and on its allocation, and everything that can end it."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from clusterrun.backends.base import Allocation, Facts
from clusterrun.backends.slurm.commands import SlurmError
from clusterrun.backends.slurm.job_log import OWN_LINE, ending, logged_ending
from clusterrun.records.attempt import Cause, Diagnosis
from clusterrun.runs.journal.event_text import describe
from clusterrun.runs.journal.status import Event, RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.spec.plan import Plan
from clusterrun.watchdog.disk_reserve import DiskReserve

HANDOVER_SECONDS = 30
_SIGNAL_PATIENCE_SECONDS = 1.5  # SLURM signals a job's steps one after another


class Superseded(Exception):
    """Another supervisor has the run: SLURM gave this node up for dead, and started the job elsewhere."""


def stop_margin(limit_seconds: float, save_seconds: float) -> float:
    """How long before the time limit to stop. In proportion, or a short limit would be all margin."""
    return min(save_seconds + HANDOVER_SECONDS, limit_seconds / 4)


class Tenure:
    def __init__(self, journal: Journal, plan: Plan, allocation: Allocation) -> None:
        self.journal, self.plan, self.allocation = journal, plan, allocation
        self.log = journal.run.job_log(None if plan.local else allocation.job_id)
        self.log_offset = self.log.stat().st_size if self.log.exists() else 0
        self.listeners: list[Callable[[Event], None]] = []  # each hears every event, and must not block or raise
        self.reserve = DiskReserve(journal.run.path / "reserve")
        self.signalled = False
        self._cancel_requested = False
        self._limit_seconds = self._ends_at = math.inf
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):  # from a `signal` directive, or a logout
            signal.signal(number, lambda *_: None)

    def _on_signal(self, *_: object) -> None:
        self.signalled = True

    @property
    def being_ended(self) -> bool:
        """By SLURM, whose SIGKILL follows its SIGTERM within seconds."""
        return self.signalled and not self.plan.local

    def say(self, event: str, **fields: Any) -> None:
        """Journal an event, provided that the run is still ours."""
        with self.owning():
            try:
                written = self.journal.append(event, **fields)
            except OSError as error:
                self.reserve.give_up_after(error)
                written = self.journal.append(event, **fields)
        if text := describe(written):
            with contextlib.suppress(OSError):
                print(f"{OWN_LINE}{time.strftime('%F %T')} {' '.join(text.split())}", flush=True)
        for listener in self.listeners:
            listener(written)

    @contextlib.contextmanager
    def owning(self) -> Iterator[RunStatus]:
        with self.journal.locked():
            yield self._own_status()

    def _own_status(self) -> RunStatus:
        status = self.journal.status()
        holders = [(e["job_id"], e["restarts"]) for e in status.events if e["event"] == "allocated"]
        ours = self.allocation.job_id, self.allocation.restarts
        if ours in holders and ours != holders[-1]:  # only a later claim counts, never a faulty read
            raise Superseded
        self._cancel_requested = status.cancel_requested
        return status

    def ask_scheduler(self) -> Facts | None:
        """Only at the start, and when something has happened: a healthy run leaves the controller alone."""
        try:
            facts = self.allocation.facts()
        except SlurmError:
            return None
        self._limit_seconds = facts.limit_seconds or math.inf
        self._ends_at = math.inf if facts.seconds_left is None else time.monotonic() + facts.seconds_left
        return facts

    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def margin(self, *, saves: bool) -> float:
        return stop_margin(self._limit_seconds, self.plan.job.checkpoint.timeout if saves else 0)

    def interruption(self, *, saves: bool = False, workers_signalled: bool = False) -> Diagnosis | None:
        """A reason to stop that doesn't come from the program. `saves` says that it needs time for a checkpoint."""
        with contextlib.suppress(OSError):
            if self.journal.changed():
                self._own_status()
        if self._cancel_requested:
            return ending(Cause.CANCELLED, "by `clusterrun cancel`")
        if self.signalled or workers_signalled:
            return self._with_failed_nodes(self._why_signalled())
        if self.plan.job.recovery.via != "none" and self.seconds_left() <= self.margin(saves=saves):
            self.ask_scheduler()  # an admin may have extended the job, and time spent suspended doesn't count
            if self.seconds_left() <= self.margin(saves=saves) + 5:
                return Diagnosis(Cause.TIME_LIMIT, "the allocation's time limit is near")
        return None

    def logged_ending(self) -> Diagnosis | None:
        return logged_ending(self.log, self.log_offset)

    def _with_failed_nodes(self, why: Diagnosis) -> Diagnosis:
        """SLURM's line in the log doesn't say which node it was."""
        with contextlib.suppress(SlurmError):
            if why.cause is Cause.NODE_FAILURE and (nodes := self.allocation.failed_nodes()):
                return replace(why, summary=f"SLURM took {', '.join(nodes[:4])} for down", culprit_nodes=nodes)
        return why

    def _why_signalled(self) -> Diagnosis:
        if found := self.logged_ending():
            return found
        facts = self.ask_scheduler()
        if facts and facts.preempted and facts.running:
            return ending(Cause.PREEMPTED, "SLURM began the grace period")
        give_up = time.monotonic() + _SIGNAL_PATIENCE_SECONDS * (not self.plan.local)
        while not (found := self.logged_ending()) and time.monotonic() < give_up:
            time.sleep(0.05)
        if found:
            return found
        if facts and (facts.preempted or facts.requeued):
            return ending(Cause.PREEMPTED if facts.preempted else Cause.REQUEUED, confirmed=False)
        if self.signalled or (facts and not facts.running):
            return ending(Cause.CANCELLED, "the supervisor was told to end")
        return Diagnosis(Cause.KILLED, "the workers got SIGTERM from outside")
