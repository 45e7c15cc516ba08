"""Make a run from a plan, or start an ended one again."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clusterrun.backends.base import own_python
from clusterrun.backends.commands import SlurmError
from clusterrun.backends.slurm_queue import slurm_is_installed
from clusterrun.runs import registry
from clusterrun.runs.files import write_json
from clusterrun.runs.journal import Journal
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_plan, write_plan
from clusterrun.runs.provenance import changed_files, describe_changes, digest, read_provenance, record_provenance
from clusterrun.runs.records import Batch, State
from clusterrun.runs.status import RunStatus
from clusterrun.spec.errors import BadInput
from clusterrun.spec.placeholders import fill_text
from clusterrun.spec.plan import Plan, with_overrides
from clusterrun.spec.script import render_local, render_sbatch
from clusterrun.watchdog.launching import rules_of
from clusterrun.watchdog.notify_url import check_url
from clusterrun.watchdog.submission import send

RUNS_FOLDER = "clusterrun-runs"


@dataclass(frozen=True)
class Submission:
    """What `--dry-run` prints, and what `start` sends."""

    id: str
    run: RunDir
    plan: Plan
    script: str
    overrides: tuple[str, ...] = ()
    sweep: str | None = None
    variant: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def prepare(plan: Plan, run_dir: Path | None, overrides: Sequence[str] = ()) -> Submission:
    """Writes nothing."""
    run_dir = run_dir and run_dir.expanduser().resolve()
    run_id = registry.unused_id(plan.job.name, run_dir)
    run_dir = run_dir or _runs_folder(plan) / run_id
    script = _script(plan, run_id, run_dir)
    return Submission(run_id, RunDir(run_dir), plan, script, _shown(overrides), warnings=plan.warnings)


def prepare_sweep(
    plans: Mapping[tuple[str, ...], Plan], folder: Path | None, overrides: Sequence[str] = ()
) -> list[Submission]:
    """`plans` are by their variants. With a `folder`, the runs lie in its subfolders 01, 02 and so on."""
    folder = folder and folder.expanduser().resolve()
    sweep_id = registry.unused_id(next(iter(plans.values())).job.name, folder and folder / "01")
    shared = tuple(_shared_checkpoints(list(plans.values())))
    submissions = []
    for number, (variant, plan) in enumerate(plans.items(), start=1):
        run_id = registry.member_id(sweep_id, number)
        run = RunDir(folder / f"{number:02}" if folder else _runs_folder(plan) / run_id)
        script, warnings = _script(plan, run_id, run.path), plan.warnings + shared
        submissions.append(Submission(run_id, run, plan, script, _shown(overrides), sweep_id, variant, warnings))
    return submissions


def _shared_checkpoints(plans: Sequence[Plan]) -> Iterator[str]:
    globs = [plan.job.workdir / fill_text(plan.job.resume.glob, plan.job.vars) for plan in plans if plan.job.resume]
    outside = [glob for glob in globs if "{run_dir}" not in str(glob)]
    if len(set(outside)) < len(outside):
        yield (
            "Runs of this sweep share resume.glob, so they would resume from one another's checkpoints. "
            "Put {run_dir} in it, and in the program's output folder."
        )


def _runs_folder(plan: Plan) -> Path:
    return (plan.site.runs_dir or plan.job.workdir / RUNS_FOLDER).resolve()


def _shown(overrides: Sequence[str]) -> tuple[str, ...]:
    return tuple(o if o.split("=")[0].split(".")[0] != "notify" else "notify=..." for o in overrides)


def start(submission: Submission) -> None:
    """If this fails, it leaves nothing behind."""
    run, plan, job = submission.run, submission.plan, submission.plan.job
    _require_means(plan)
    made = _claim(run)
    try:
        journal = Journal(run)
        with journal.locked():
            _store(run, plan, submission.script)
            command = job.command if isinstance(job.command, str) else shlex.join(job.command)
            record_provenance(run, plan.job_file, job.workdir, fill_text(command, job.vars))
            journal.append(
                "created",
                id=submission.id,
                name=job.name,
                local=plan.local,
                gpus=_gpus(plan),
                batch=Batch(job.batch.size, job.batch.accumulation),
                overrides=submission.overrides,
                sweep=submission.sweep,
                variant=submission.variant,
                notifies=bool(job.notify),
            )
            registry.register(submission.id, run)
            send(journal, os.environ)
    except (SlurmError, OSError) as error:
        registry.forget(submission.id)
        _remove(run, made)
        raise BadInput(_failure(error)) from error
    if made[:1] == [run.path.parent] and run.path.parent.name == RUNS_FOLDER:
        (run.path.parent / ".gitignore").write_text("*\n")


def start_again(journal: Journal, overrides: Sequence[str]) -> tuple[str, ...]:
    """Returns the plan's new warnings. The run keeps the batch that it had shrunk to, unless told another."""
    run = journal.run
    with journal.locked():
        status, old = journal.status(), read_plan(run)
        if status.state not in (State.FAILED, State.CANCELLED):
            raise BadInput(f"{status.id} is {status.state}. Only a run that failed or was cancelled can be resumed.")
        plan = with_overrides(old, overrides) if overrides else old
        _require_means(plan)
        batch, old_script = _batch_to_resume_with(status, plan, overrides), run.script.read_text(encoding="utf-8")
        _store(run, plan, _script(plan, status.id, run.path))
        changed = _samples_per_step(plan, batch) != _samples_per_step(old, status.batch)
        journal.append(
            "resumed",
            overrides=_shown(overrides),
            batch=batch,
            gpus=_gpus(plan),
            effective_batch_changed=changed,
            notifies=bool(plan.job.notify),
        )
        try:
            send(journal, os.environ)
        except SlurmError as error:
            _store(run, old, old_script)
            journal.append("resume_refused", reason=_failure(error))
            raise BadInput(_failure(error)) from error
    warnings = [*(plan.warnings if overrides else ()), *_changes_since_submission(run)]
    if changed:
        warnings.append("The effective batch differs from what the run has used so far.")
    return tuple(warnings)


def _changes_since_submission(run: RunDir) -> Iterator[str]:
    if provenance := read_provenance(run):
        if changed := changed_files(provenance):
            yield describe_changes(changed)
        if digest(Path(provenance.job_file)) not in ("", provenance.job_file_digest):
            yield (
                f"{provenance.job_file} has changed, but a run keeps the job as it was submitted. "
                "To change it, pass KEY.PATH=VALUE to `resume`."
            )


def _batch_to_resume_with(status: RunStatus, plan: Plan, overrides: Sequence[str]) -> Batch:
    given = {override.split("=")[0].strip() for override in overrides}
    asked, batch = plan.job.batch, status.batch
    size = asked.size if given & {"batch", "batch.size"} else batch.size
    if given & {"batch", "batch.accumulation"} or not (size and batch.effective):
        return Batch(size, asked.accumulation)
    # A size alone is a shrink by hand: keep the effective batch where that can be done.
    accumulates = rules_of(plan).command_accumulates or any(attempt.outcome.accumulates for attempt in status.attempts)
    keeps = accumulates and batch.effective % size == 0
    return Batch(size, batch.effective // size if keeps else batch.accumulation)


def _samples_per_step(plan: Plan, batch: Batch) -> int:
    return (batch.effective or 1) * (plan.job.world_size if plan.job.batch.scope == "rank" else 1)


def _script(plan: Plan, run_id: str, run_dir: Path) -> str:
    supervisor = [*own_python(), "-m", "clusterrun.watchdog", str(run_dir)]
    if plan.local:
        return render_local(plan, run_dir=run_dir, supervisor=supervisor)
    return render_sbatch(plan, run_id=run_id, run_dir=run_dir, supervisor=supervisor)


def _gpus(plan: Plan) -> int:
    return plan.job.resources.nodes * plan.job.resources.gpus_per_node


def _require_means(plan: Plan) -> None:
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


def _store(run: RunDir, plan: Plan, script: str) -> None:
    write_plan(run, plan)
    run.script.write_text(script, encoding="utf-8")
    if not plan.local:
        write_json(run.environment, {"env": dict(os.environ)}, durable=True)


def _remove(run: RunDir, made: list[Path]) -> None:
    for path in run.path.iterdir():  # it was empty when we claimed it
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
    for folder in reversed(made):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _failure(error: Exception) -> str:
    return f"SLURM did not take the job:\n{error}" if isinstance(error, SlurmError) else f"Can't start the run: {error}"
