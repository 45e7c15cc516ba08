"""One allocation's report in the site's `usage_dir`: a live file while it lasts, and a last one at its end."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clusterrun.backends.slurm.own_job import id_of_job
from clusterrun.records.idling import Reason
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.usage.formats import ENDED, LIVE, Holding, OpenAttempt, public_id
from clusterrun.runs.usage.ledger import Ledger, read_ledger, uptime, write_ledger
from clusterrun.runs.usage.writing import dated_name, new_token, publish

BEGAN_VARIABLE = "CLUSTERRUN_SCRIPT_BEGAN"  # the node's uptime at the script's first command


class UsageReport:
    """Only `turn_to` is quick. The other methods use storage, and so belong on a side thread."""

    def __init__(self, usage_dir: Path, status: RunStatus, partition: str | None, nodes: Sequence[str]) -> None:
        self._usage_dir = usage_dir
        self._run = RunDir(status.run_dir)
        self.run_id = public_id(status)
        self.partition = partition or os.environ.get("SLURM_JOB_PARTITION")
        self._job_id = id_of_job(os.environ)
        self._gpus = status.gpus
        self._nodes = tuple(nodes)
        self._lock = threading.Lock()

        began = os.environ.get(BEGAN_VARIABLE)  # a script from before that line has none
        script = f"{self._job_id} {os.environ.get('SLURM_RESTART_COUNT', 0)} {began or os.getppid()}"
        found = read_ledger(self._run)
        self._earlier_token = found.token if found and found.script != script else None
        if found and found.script == script:
            self._ledger = found
        else:
            began_at = float(began) if began else uptime()
            self._ledger = Ledger(script, new_token(), began_at, Reason.SETUP, began_at)

    @property
    def reason(self) -> str | None:
        return self._ledger.reason

    def turn_to(self, reason: str | None) -> None:
        """Count the time from now on under this reason. None stands for an attempt, which counts its own."""
        with self._lock:
            self._ledger = self._ledger.turned_to(reason, uptime())

    def save(self) -> None:
        write_ledger(self._run, self._ledger)

    def seconds_until_due(self) -> float:
        return self._ledger.seconds_until_due(uptime())

    def publish_live(self, attempt: OpenAttempt | None = None, attempts_reason: str = Reason.UNKNOWN) -> None:
        self._retire_earlier_file()
        with self._lock:
            self._ledger = replace(self._ledger, published_at=uptime())
        self.save()  # first, so that the next process goes on with this file
        publish(self._live_file(self._ledger.token), self._holding(attempt, attempts_reason))

    def publish_end(self, attempt: OpenAttempt | None = None) -> None:
        self._retire_earlier_file()
        self.save()
        token = self._ledger.token
        if publish(self._usage_dir / dated_name(ENDED, token), self._holding(attempt, Reason.UNKNOWN)):
            with contextlib.suppress(OSError):
                self._live_file(token).unlink()
        else:  # a full disk may still allow this, and the run must not seem to be live
            self._retire(token)

    def _holding(self, attempt: OpenAttempt | None, attempts_reason: str) -> Holding:
        now = uptime()
        ledger = self._ledger
        return Holding(
            ledger.token,
            self.run_id,
            self._job_id,
            self.partition,
            self._nodes,
            self._gpus,
            seconds=round(max(0.0, now - ledger.began_at), 1),
            reason=ledger.reason or attempts_reason,
            outside_attempts=ledger.turned_to(None, now).seconds,
            attempt=attempt,
        )

    def _retire_earlier_file(self) -> None:
        """The run's last allocation leaves its live file behind if it is killed outright."""
        if self._earlier_token:
            self._retire(self._earlier_token)
            self._earlier_token = None

    def _retire(self, token: str) -> None:
        with contextlib.suppress(OSError):
            self._live_file(token).rename(self._usage_dir / dated_name(ENDED, token))

    def _live_file(self, token: str) -> Path:
        return self._usage_dir / f"{token}{LIVE}"
