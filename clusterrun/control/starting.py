"""Make the directory of a prepared run, and send it to its queue."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from clusterrun.backends.errors import Refused, SchedulerError, Unreachable
from clusterrun.backends.slurm.queue import slurm_is_installed
from clusterrun.backends.submission import send
from clusterrun.control.preparing import RUNS_FOLDER, Submission
from clusterrun.control.waiting import job_to_wait_for
from clusterrun.errors import BadInput
from clusterrun.notify.url import check_url
from clusterrun.records import events
from clusterrun.records.batch import Batch
from clusterrun.runs import registry
from clusterrun.runs.journal.store import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import write_environment, write_plan
from clusterrun.runs.provenance import record_provenance
from clusterrun.spec.plan import Plan


def send_to_queue(journal: Journal) -> None:
    send(journal, os.environ, after=job_to_wait_for(journal.status().waits_for))


def start(submission: Submission, hand_over: Callable[[Journal], None] = send_to_queue) -> None:
    """If this fails, it leaves nothing behind. `hand_over` gives the new run its job."""
    run = submission.run
    plan = submission.plan
    job = plan.job
    require_means(plan)
    made = _claim(run)
    try:
        journal = Journal(run)
        with journal.locked():
            store(run, plan, submission.script)
            record_provenance(run, plan, submission.snapshot)
            created = events.Created(
                id=submission.id,
                name=job.name,
                local=plan.local,
                gpus=plan.job.gpus,
                batch=Batch(job.batch.size, job.batch.accumulation),
                overrides=submission.overrides,
                sweep=submission.sweep,
                variant=submission.variant,
                notifies=bool(job.notify),
            )
            journal.append(created)
            if submission.existing_checkpoint:
                journal.append(submission.existing_checkpoint)
            if submission.after:
                journal.append(submission.after)
            if submission.avoided:
                journal.append(submission.avoided)
            registry.register(submission.id, run)
            hand_over(journal)
    except (SchedulerError, OSError) as error:
        registry.forget(submission.id)
        _remove(run, made)
        raise BadInput(failure(error)) from error
    if made[:1] == [run.path.parent] and run.path.parent.name == RUNS_FOLDER:
        (run.path.parent / ".gitignore").write_text("*\n")


def require_means(plan: Plan) -> None:
    """Refuse a plan that needs what this machine lacks."""
    if not plan.local and not slurm_is_installed():
        raise BadInput("There is no `sbatch` here. Submit from a login node, or add --local to run on this machine.")
    for number, notifier in enumerate(plan.job.notify, start=1):
        if notifier.url:
            check_url(number, notifier.url)


def _claim(run: RunDir) -> list[Path]:
    """Make the directory ours alone, and return the folders that had to be made, outermost first."""
    made = [folder for folder in (*reversed(run.path.parents), run.path) if not folder.exists()]
    try:
        run.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not run.is_own():
            raise BadInput(f"{run.path} belongs to another user. Choose another --run-dir.")
        if not any(run.path.iterdir()):
            run.path.chmod(0o700)
            if not any(run.path.iterdir()):  # until now, others may have been able to add to it
                run.script.touch(mode=0o600, exist_ok=False)  # of two commands that race, one fails here
                return made
    except FileExistsError:
        pass
    except OSError as error:
        raise BadInput(
            f"Can't make the run directory {run.path}: {error.strerror}. Choose one with --run-dir."
        ) from None
    if run.journal.exists():
        raise BadInput(f"{run.path} already holds a run. Choose another --run-dir, or `clusterrun resume` that one.")
    raise BadInput(f"{run.path} is not an empty folder. Choose another --run-dir.")


def store(run: RunDir, plan: Plan, script: str) -> None:
    write_plan(run, plan)
    run.script.write_text(script, encoding="utf-8")
    if not plan.local:
        write_environment(run, os.environ)


def _remove(run: RunDir, made: list[Path]) -> None:
    for path in run.path.iterdir():  # it was empty when we claimed it
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
    for folder in reversed(made):
        with contextlib.suppress(OSError):
            folder.rmdir()


def failure(error: Exception) -> str:
    if isinstance(error, Unreachable):
        return f"SLURM gave no answer:\n{error}\nTry again. If it did take the job, that job will do nothing."
    if isinstance(error, Refused):
        return f"SLURM did not take the job:\n{error}\n`clusterrun cluster show` lists what each partition offers."
    return f"Can't start the run: {error}"
