"""`clusterrun run`: starts a run where the command stands, and stays with it to its end."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from clusterrun import api
from clusterrun.backends.errors import SchedulerError
from clusterrun.backends.slurm.own_job import OwnJob, own_job
from clusterrun.cli import formatting, output
from clusterrun.cli.commands.watching import INTERRUPTED, ending
from clusterrun.cli.views.relay import Relay
from clusterrun.control import preparing
from clusterrun.control.own_job import planning
from clusterrun.control.own_job.guest import Guest
from clusterrun.control.own_job.joining import join
from clusterrun.errors import BadInput
from clusterrun.records.state import State
from clusterrun.rules.diagnosis.slurm_log import OWN_LINE
from clusterrun.rules.lifecycle import CONTINUES_ELSEWHERE
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import how_to_go_on, lost_its_allocation, state_sentence
from clusterrun.spec.plan import Plan


def run(arguments: Sequence[str], command: Sequence[str], *, local: bool, run_dir: Path | None) -> int:
    """`arguments` are the job file, if there is one, and the overrides. Returns the exit status."""
    job_file, overrides = _job_file_and_overrides(arguments, has_command=bool(command))
    document = planning.read_job(job_file, overrides, command)
    if local:
        return _run_here(planning.local_plan(document), run_dir, overrides)
    own = _require_own_job()
    return _run_inside(own, planning.plan_inside(own, document), run_dir, overrides)


def _job_file_and_overrides(arguments: Sequence[str], *, has_command: bool) -> tuple[Path | None, Sequence[str]]:
    if not arguments or ("=" in arguments[0] and not Path(arguments[0]).is_file()):
        return None, arguments
    first = Path(arguments[0])
    if not has_command and first.suffix not in (".yaml", ".yml") and (first.suffix == ".py" or not first.is_file()):
        raise BadInput(
            f"{first} is not a job file.\nPut `--` before a command: clusterrun run -- {' '.join(arguments)}"
        )
    return first, arguments[1:]


def _require_own_job() -> OwnJob:
    try:
        own = own_job()
    except SchedulerError as error:
        raise BadInput(f"SLURM_JOB_ID is set, but SLURM can't tell of that job: {error}") from error
    if own is None:
        raise BadInput(
            "`clusterrun run` works inside a SLURM job: in an sbatch script, or after `salloc`.\n"
            "Add --local to run on this machine, or use `clusterrun submit` to ask for a job."
        )
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise BadInput(
            "`clusterrun run` starts the ranks itself, so srun must not start several of it.\nDrop the srun."
        )
    return own


def _run_here(plan: Plan, run_dir: Path | None, overrides: Sequence[str]) -> int:
    submission = preparing.prepare(plan, run_dir, overrides)
    for warning in submission.warnings:
        output.warn(warning)
    relay = Relay(RunStatus(submission.run.path, local=True))
    status = api.start(submission)
    _say(f"Started {status.id} on this machine, with {_ranks(plan)}, in {status.run_dir}")
    canceller = _Canceller(status)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, canceller.on_signal)
    return _tell_of_end(_pass_on(api.follow(status), relay), canceller)


def _run_inside(own: OwnJob, plan: Plan, run_dir: Path | None, overrides: Sequence[str]) -> int:
    joined = join(own, plan, run_dir, overrides)
    status = joined.run
    if status.state.final:
        _say(f"{state_sentence(status.id, status.state)} That was before this start, so nothing is run.")
        return _exit_status(status)
    for warning in joined.warnings:
        output.warn(warning)
    _say(f"{'Started' if joined.is_new else 'Going on with'} {status.id}, with {_ranks(plan)}, in {status.run_dir}")

    relay = Relay(status)
    canceller = _Canceller(status)
    signal.signal(signal.SIGINT, canceller.on_signal)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # from the script's `--signal`; the supervisor times the limit
        signal.signal(number, lambda *_: None)
    guest = Guest(status, own, plan.job.tasks_per_node)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: guest.terminate())
    status = _pass_on(guest.follow(), relay)
    if status.state.final:
        return _tell_of_end(api.status(status), canceller)
    guest.await_requeue()
    return CONTINUES_ELSEWHERE


class _Canceller:
    """Cancels the run on a signal. It takes a thread, so that the program's last output is still passed on."""

    def __init__(self, status: RunStatus) -> None:
        self._thread = threading.Thread(target=api.cancel, args=(status,), daemon=True)
        self.signal_number = 0

    def on_signal(self, number: int, _: object) -> None:
        if self.signal_number:
            raise KeyboardInterrupt  # the supervisor goes on cancelling
        self.signal_number = number
        self._thread.start()


def _pass_on(statuses: Iterator[RunStatus], relay: Relay) -> RunStatus:
    """Returns the last of the statuses."""
    for status in statuses:
        relay.update(status)
    return status


def _tell_of_end(status: RunStatus, canceller: _Canceller) -> int:
    with contextlib.suppress(OSError), contextlib.redirect_stdout(sys.stderr):
        print(ending(status))
        if status.in_own_job and lost_its_allocation(status):
            print(how_to_go_on(status))
    was_interrupted = canceller.signal_number == signal.SIGINT and status.state is State.CANCELLED
    return INTERRUPTED if was_interrupted else _exit_status(status)


def _exit_status(status: RunStatus) -> int:
    return 0 if status.state is State.COMPLETED else 1


def _ranks(plan: Plan) -> str:
    job = plan.job
    what = "one copy of the command" if job.launch == "self" else formatting.count(job.tasks_per_node, "rank")
    return what if job.resources.nodes == 1 else f"{what} on each of {job.resources.nodes} nodes"


def _say(text: str) -> None:
    print(f"{OWN_LINE}{output.plain(text)}", file=sys.stderr, flush=True)
