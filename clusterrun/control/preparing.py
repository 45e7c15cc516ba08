"""From a plan to a run's id, directory and script. Nothing is written yet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from clusterrun.control.avoiding import nodes_to_avoid, recent_runs
from clusterrun.control.waiting import require_can_wait
from clusterrun.interpreter import own_python
from clusterrun.records.events import CheckpointFound, NodesAvoided, WaitsFor
from clusterrun.records.state import State
from clusterrun.runs import registry
from clusterrun.runs.checkpoint_origin import existing_checkpoint
from clusterrun.runs.code.selection import Code, Contents, select_code
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.provenance import listed
from clusterrun.spec.plan import Plan
from clusterrun.spec.sbatch.script import render_local, render_sbatch
from clusterrun.spec.shell.placeholders import fill_text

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
    snapshot: Code | None = field(default=None, repr=False)
    existing_checkpoint: CheckpointFound | None = None
    after: WaitsFor | None = None
    avoided: NodesAvoided | None = None


def prepare(plan: Plan, run_dir: Path | None, overrides: Sequence[str] = ()) -> Submission:
    """Writes nothing."""
    run_dir = run_dir and run_dir.expanduser().resolve()
    run_id = registry.unused_id(plan.job.name, run_dir)
    run = RunDir(run_dir or _runs_folder(plan) / run_id, run_id)
    script = render(plan, run_id, run.path)
    submission = Submission(run_id, run, plan, script, without_secrets(overrides), warnings=plan.warnings)
    return _with_files(submission, {})


def prepare_sweep(
    plans: Mapping[tuple[str, ...], Plan], folder: Path | None, overrides: Sequence[str] = ()
) -> list[Submission]:
    """`plans` are by their variants. With a `folder`, the runs lie in its subfolders 01, 02 and so on."""
    folder = folder and folder.expanduser().resolve()
    sweep_id = registry.unused_id(next(iter(plans.values())).job.name, folder and folder / "01")
    shared = tuple(_shared_checkpoints(list(plans.values())))
    shown = without_secrets(overrides)
    submissions = []
    for number, (variant, plan) in enumerate(plans.items(), start=1):
        run_id = registry.member_id(sweep_id, number)
        run = RunDir(folder / f"{number:02}" if folder else _runs_folder(plan) / run_id, run_id)
        script = render(plan, run_id, run.path)
        warnings = plan.warnings + shared
        submissions.append(Submission(run_id, run, plan, script, shown, sweep_id, variant, warnings))
    already_read: Contents = {}
    return [_with_files(submission, already_read) for submission in submissions]


def waiting_for(earlier: RunStatus, submission: Submission) -> Submission:
    """The submission, changed to start only once `earlier` has completed. Raises BadInput where it never would."""
    if earlier.state is State.COMPLETED:
        return submission
    plan = submission.plan
    require_can_wait(earlier, plan, submission.script)
    script = render(plan, submission.id, submission.run.path, waits=True)
    return replace(submission, script=script, after=WaitsFor(earlier.id, str(earlier.run_dir)))


def avoiding_bad_nodes(submissions: Sequence[Submission]) -> list[Submission]:
    """The submissions, changed to keep away from the nodes that the user's recent runs have found faulty."""
    runs = [] if all(submission.plan.local for submission in submissions) else recent_runs()
    changed = []
    for submission in submissions:
        if avoided := nodes_to_avoid(submission.plan, submission.script, runs):
            submission = replace(submission, avoided=avoided, warnings=(*submission.warnings, avoided.text))
        changed.append(submission)
    return changed


def snapshot_warnings(snapshot: Code) -> Iterator[str]:
    if snapshot.left_out:
        yield f"The snapshot leaves out {listed(snapshot.left_out)}, which the job's bash lines write or remove."


def _with_files(submission: Submission, already_read: Contents) -> Submission:
    """Adds what depends on the workdir's files: the snapshot, and a checkpoint that is there already."""
    plan = submission.plan
    warnings = list(submission.warnings)
    snapshot = select_code(plan, already_read) if plan.job.snapshot else None
    if snapshot:
        warnings += snapshot_warnings(snapshot)
    if found := existing_checkpoint(plan, submission.run):
        whose = f", which {found.writer} wrote" if found.writer else ""
        warnings.append(
            f"resume.glob already matches {found.path}{whose}, so this new run will start from it. "
            "To start afresh, move the checkpoints away, or put {run_dir} in the glob and in the output folder."
        )
    return replace(submission, warnings=tuple(warnings), snapshot=snapshot, existing_checkpoint=found)


def _shared_checkpoints(plans: Sequence[Plan]) -> Iterator[str]:
    globs = [plan.job.workdir / fill_text(plan.job.resume.glob, plan.job.vars) for plan in plans if plan.job.resume]
    outside = [glob for glob in globs if "{run_dir}" not in str(glob) and "{run_id}" not in str(glob)]
    if len(set(outside)) < len(outside):
        yield (
            "Runs of this sweep share resume.glob, so they would resume from one another's checkpoints. "
            "Put {run_dir} in it, and in the program's output folder."
        )


def _runs_folder(plan: Plan) -> Path:
    return (plan.site.runs_dir or plan.job.workdir / RUNS_FOLDER).resolve()


def without_secrets(overrides: Sequence[str]) -> tuple[str, ...]:
    return tuple(o if o.split("=")[0].split(".")[0] != "notify" else "notify=..." for o in overrides)


def render(plan: Plan, run_id: str, run_dir: Path, *, waits: bool = False) -> str:
    """With `waits`, the script goes on only once the run that this one waits for has completed."""
    supervisor = [*own_python(), "-m", "clusterrun.watchdog", str(run_dir)]
    gate = [*own_python(), "-m", "clusterrun.control.gate", str(run_dir)] if waits else []
    idle_setup = []
    if max_idle := plan.site.max_idle_seconds:
        idle_setup = [*own_python(), "-m", "clusterrun.watchdog.idle_setup", str(run_dir), str(max_idle)]
    if plan.local:
        return render_local(
            plan, run_id=run_id, run_dir=run_dir, supervisor=supervisor, gate=gate, idle_setup=idle_setup
        )
    setup_usage = [*own_python(), "-m", "clusterrun.watchdog.setup_usage", str(run_dir)]
    return render_sbatch(
        plan,
        run_id=run_id,
        run_dir=run_dir,
        supervisor=supervisor,
        gate=gate,
        setup_usage=setup_usage,
        idle_setup=idle_setup,
    )
