"""Send a run's notices. Each goes out from a process of its own, which can neither block nor crash the supervisor."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from clusterrun.errors import BadInput
from clusterrun.interpreter import own_python
from clusterrun.notify.notices import Notice, notices
from clusterrun.records import events
from clusterrun.records.events import Event
from clusterrun.runs import registry
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import add_progress

if TYPE_CHECKING:
    from clusterrun.spec.job import Job, Notifier

PATIENCE_SECONDS = 20
_HANDOVER_SECONDS = 1  # what is cut short then, the next allocation sends
_HEAD_START_SECONDS = 2  # for a supervisor that has only just journalled the end, and has the job's environment
_TURN_SECONDS = 5  # how long a notice waits for the one before it, so that a notifier gets them in order
_NEWS = (
    events.AttemptStarted,
    events.StartJudged,
    events.Diverged,
    events.Diagnosed,
    events.AttemptEnded,
    events.Finished,
)
# SLURM sends SIGTERM to every process of a job that it requeues or cancels, just when there is something to tell.
_IGNORING_SIGTERM = ["bash", "-c", 'trap "" TERM; exec "$@"', "clusterrun-notify"]
# Through the environment, because anyone on the node can read a process's arguments.
_SCRIPT = "CLUSTERRUN_NOTIFY_SCRIPT"


class NotificationSender:
    """A file in the run's `notified` folder claims a notice for one notifier. It is empty until the try has ended."""

    def __init__(self, run: RunDir, job: Job, *, takes_over: bool = False) -> None:
        """With `takes_over`, the notices that an earlier supervisor had claimed but not finished are sent again."""
        self._run = run
        self._job = job
        self._threads: list[threading.Thread] = []
        self._latest: dict[int, threading.Thread] = {}  # by the notifier's number
        self._give_up_at = float("inf")
        self._retry = takes_over

    def hear(self, event: Event) -> None:
        if self._job.notify and isinstance(event, _NEWS):
            with contextlib.suppress(Exception):  # no message is worth the run
                self.send_what_is_due()

    def send_what_is_due(self) -> None:
        """Returns at once."""
        retry = self._retry
        self._retry = False
        status = add_progress(Journal(self._run).status())
        for notice in notices(status, recovers=self._job.recovery.via != "none"):
            folder = _claims(self._run, notice.time)
            folder.mkdir(parents=True, exist_ok=True)
            for number, notifier in enumerate(self._job.notify, start=1):
                claim = folder / str(number)
                if set(notifier.on) & set(notice.kinds) and _take(claim, retry=retry):
                    arguments = (status.id, notice, notifier, claim, self._latest.get(number))
                    thread = threading.Thread(target=self._send, args=arguments, daemon=True)
                    thread.start()
                    self._threads.append(thread)
                    self._latest[number] = thread

    def close(self) -> None:
        """Give what is under way a bounded chance. A run that goes on elsewhere must not wait for it."""
        if self._threads and not Journal(self._run).status().state.final:
            self._give_up_at = time.monotonic() + _HANDOVER_SECONDS
        deadline = min(self._give_up_at, time.monotonic() + _TURN_SECONDS + PATIENCE_SECONDS) + 2
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _send(
        self, run_id: str, notice: Notice, notifier: Notifier, claim: Path, previous: threading.Thread | None
    ) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # inherited, until the child ignores it
        if previous is not None:
            previous.join(_TURN_SECONDS)
        if time.monotonic() > self._give_up_at:
            return
        try:
            problem = self._await(self._launch(run_id, notice, notifier))
        except (OSError, ValueError):
            problem = "could not be started"
        if problem and time.monotonic() > self._give_up_at:
            return
        with contextlib.suppress(OSError, BadInput):
            claim.write_text(problem or "sent")
            if problem:  # and never its output, which tends to quote its address
                text = f"Notifier {claim.name} ({'a URL' if notifier.url else 'a command'}) {problem}."
                Journal(self._run).append(events.NotifierFailed(text))

    def _launch(self, run_id: str, notice: Notice, notifier: Notifier) -> subprocess.Popen[bytes]:
        text = notice.text.replace("\0", "")[:4000]
        env = os.environ | {
            "CLUSTERRUN_EVENT": notice.kinds[0],
            "CLUSTERRUN_RUN_ID": run_id,
            "CLUSTERRUN_RUN_DIR": str(self._run.path),
            "CLUSTERRUN_STATE": str(notice.state),
            "CLUSTERRUN_TITLE": notice.title,
            "CLUSTERRUN_MESSAGE": text,
        }
        given = f"{text}\n"
        if notifier.command is None:
            argv = [*own_python(), "-m", "clusterrun.notify.url"]
            given = json.dumps(notifier.url)
        elif isinstance(notifier.command, str):
            argv = ["bash", "-c", f'eval "${_SCRIPT}"']
            env[_SCRIPT] = notifier.command
        else:
            argv = list(notifier.command)
        process = subprocess.Popen(
            [*_IGNORING_SIGTERM, *argv],
            cwd=self._run.path if notifier.url else self._job.workdir,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin as stream:
            stream.write(given.encode(errors="replace"))
        return process

    def _await(self, process: subprocess.Popen[bytes]) -> str | None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while process.poll() is None:
            if time.monotonic() > min(deadline, self._give_up_at):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return f"took more than {PATIENCE_SECONDS}s, and was ended"
            time.sleep(0.05)
        return f"failed with exit status {process.returncode}" if process.returncode else None


def tell_of_unattended_end(status: RunStatus) -> None:
    """Notify of a run that ended without a supervisor. The command that finds it starts a detached process for that."""
    run = RunDir(status.run_dir)
    if not status.notifies or status.ended_at is None or _claims(run, status.ended_at).exists():
        return
    if registry.holds(status):  # looking at someone else's run must not run their commands
        with contextlib.suppress(OSError):
            _claims(run, status.ended_at).mkdir(parents=True)
            argv = ["bash", "-c", '"$@" &', "bash", *own_python(), "-m", __name__, str(run.path)]
            quiet = subprocess.DEVNULL
            subprocess.run(argv, cwd=run.path, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def _claims(run: RunDir, event_time: float) -> Path:
    return run.notified / f"{event_time:.3f}"


def _take(claim: Path, *, retry: bool) -> bool:
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        return retry and not claim.stat().st_size
    return True


def _main(run: RunDir) -> None:
    from clusterrun.runs.plans import read_plan

    time.sleep(_HEAD_START_SECONDS)
    courier = NotificationSender(run, read_plan(run).job)
    courier.send_what_is_due()
    courier.close()


if __name__ == "__main__":
    _main(RunDir(Path(sys.argv[1])))
