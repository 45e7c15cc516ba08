"""`logs`: a log's bytes on standard output, and everything else on standard error."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from clusterrun import api
from clusterrun.cli import output
from clusterrun.cli.views import summary
from clusterrun.cli.views.log_files import culprit, rank_log, start_of_last_lines
from clusterrun.errors import BadInput
from clusterrun.records.attempt import Attempt
from clusterrun.records.decisions import Action
from clusterrun.records.phase import PhaseName
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.journal.status_text import cautions
from clusterrun.runs.layout import RunDir
from clusterrun.runs.live.last_seen import last_heartbeats


def show(
    run: RunStatus,
    *,
    rank: int | None,
    attempt: int | None,
    lines: int | None,
    job: bool,
    follow: bool,
    phase: PhaseName | None = None,
) -> None:
    if attempt is not None and not 1 <= attempt <= len(run.attempts):
        raise BadInput(f"--attempt is {attempt}, but {run.id} has had {len(run.attempts)}.")
    printer = _Printer(lines)
    chose_a_log = phase or job or attempt or rank is not None
    if not chose_a_log and (fatal := summary.fatal_phase(run)):
        phase = fatal.name
    if phase:
        run = _show_phase(printer, run, phase, follow=follow)
    # A job that failed in `setup` made no attempt, and an earlier job's ranks would tell of another failure.
    elif job or (attempt is None and rank is None and run.state is State.FAILED and not summary.fatal_attempt(run)):
        run = _show_jobs(printer, run, attempt, follow=follow)
    else:
        number = attempt or max(1, len(run.attempts))
        run = _show_rank(printer, run, number, _choose_rank(run, rank, number), follow=follow)
    if not printer.found_any:
        _aside(f"{run.id} is {run.state}, and has no log{'' if run.state.final else ' yet'}.")
    for text in cautions(run):
        _aside(text)


def _choose_rank(run: RunStatus, rank: int | None, number: int) -> int:
    if not run.attempts:
        return rank or 0
    attempt = run.attempts[number - 1]
    if rank is None:
        return culprit(attempt) if run.state is State.FAILED else 0
    files = RunDir(run.run_dir).attempt(number)
    known = [each.rank for each in last_heartbeats(files)]
    all_known = len(files.heartbeat_files()) == len(attempt.nodes) and (attempt.ended_at or run.step)
    if rank < 0 or (all_known and rank not in known and not files.log(rank).exists()):
        raise BadInput(f"--rank is {rank}, but {run.id} has ranks 0 to {max(known, default=0)}.")
    return rank


def _show_phase(printer: _Printer, run: RunStatus, name: PhaseName, *, follow: bool) -> RunStatus:
    """Its latest start and, with `follow`, those that come after it until one completes."""
    latest = max((each.number for each in run.phases if each.name is name), default=1)
    for current in api.follow(run) if follow else [run]:
        starts = [each for each in current.phases if each.name is name and each.number >= latest]
        for each in starts:
            printer.copy(RunDir(run.run_dir).phase_log(each), f"`{name}`")
        if any(each.completed for each in starts):
            break
    return current


def _show_jobs(printer: _Printer, run: RunStatus, attempt: int | None, *, follow: bool) -> RunStatus:
    wanted = attempt and RunDir(run.run_dir).job_log(run.attempts[attempt - 1].slurm_job_id)
    first = max((n for n, log in enumerate(_job_logs(run)) if (log == wanted if wanted else log.exists())), default=0)
    for current in api.follow(run) if follow else [run]:
        for log in _job_logs(current)[first : None if follow else first + 1]:
            printer.copy(log, "the job")
    return current


def _job_logs(run: RunStatus) -> list[Path]:
    return [RunDir(run.run_dir).job_log(job_id) for job_id in ([None] if run.local else run.job_ids)]


def _show_rank(printer: _Printer, run: RunStatus, number: int, rank: int, *, follow: bool) -> RunStatus:
    folder = RunDir(run.run_dir)
    log = None
    for current in api.follow(run) if follow else [run]:
        for attempt in current.attempts[number - 1 : None if follow else number]:
            if attempt.number > number:
                _aside(_how_it_ended(current.attempts[number - 1]))
                number = attempt.number
                log = None
            if log is None or not log.exists():  # finding it reads every node's heartbeats
                log = rank_log(current, attempt, rank)
            if log.exists():
                printer.copy(log, f"attempt {number}, rank {rank}")
            elif attempt.ended_at:
                printer.copy(folder.attempt(number).workers_log, f"attempt {number}, which had no ranks")
    if not current.attempts and current.phases:
        printer.copy(folder.phase_log(current.phases[-1]), f"`{current.phases[-1].name}`")
    elif not current.attempts:
        printer.copy(folder.job_log(current.slurm_job_id), "the job")
    return current


class _Printer:
    """Prints what is new in each log that it is given. `lines` holds for the first."""

    def __init__(self, lines: int | None) -> None:
        self._lines = lines
        self._offsets: dict[Path, int] = {}

    @property
    def found_any(self) -> bool:
        return bool(self._offsets)

    def copy(self, path: Path, label: str) -> None:
        try:
            log = path.open("rb")  # afresh, which is what makes NFS look for more
        except FileNotFoundError:
            return
        with log:
            if path not in self._offsets:
                _aside(f"==> {label}: {path} <==")
                skip = self._lines is not None and not self._offsets
                self._offsets[path] = start_of_last_lines(path, self._lines or 0) if skip else 0
            log.seek(self._offsets[path])
            shutil.copyfileobj(log, sys.stdout.buffer)
            self._offsets[path] = log.tell()
        sys.stdout.buffer.flush()


def _how_it_ended(attempt: Attempt) -> str:
    why = attempt.diagnosis.summary if attempt.diagnosis else "it completed"
    if attempt.decision and attempt.action is not Action.STOP:
        why += f"; {attempt.decision.reason}"
    return f"==> attempt {attempt.number} ended: {why} <=="


def _aside(text: str) -> None:
    print(output.plain(text), file=sys.stderr, flush=True)
