"""The commands that start and end runs."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from clusterrun.cli.commands.arguments import (
    Json,
    Overrides,
    RunFolder,
    RunName,
    RunOrSweep,
    Wait,
    complete_run,
    examples,
)

app = typer.Typer()


@app.command(
    epilog=examples(
        "submit job.yaml",
        "submit job.yaml resources.nodes=2 batch.size=16 --wait",
        "submit job.yaml --sweep vars.lr=1e-3,3e-4 --sweep vars.seed=1,2,3",
        "submit decode.yaml --after asr-7k2q",
        "submit job.yaml --dry-run",
    )
)
def submit(
    job_file: Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job file.")],
    overrides: Overrides = None,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine, without SLURM.")] = False,
    run_dir: RunFolder = None,
    sweep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Start a run for each value. Repeat it for combinations, 100 at most."),
    ] = None,
    after: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Start once that run has completed.", autocompletion=complete_run),
    ] = None,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and submit nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Start a run, or a sweep of runs."""
    from clusterrun import api
    from clusterrun.cli import output
    from clusterrun.cli.commands import watching
    from clusterrun.cli.commands.selection import Selection
    from clusterrun.control.sweeps import parse_axes

    if sweep:
        submissions = api.prepare_sweep(job_file, parse_axes(sweep), overrides or (), local=local, run_dir=run_dir)
    else:
        submissions = [api.prepare(job_file, overrides or (), local=local, run_dir=run_dir)]
    submissions = api.behind(after, submissions)
    if "SLURM_JOB_ID" in os.environ and not (local or after or "CLUSTERRUN_RUN_ID" in os.environ):
        output.warn("`submit` asks SLURM for another job. To train in the one that you are in, use `clusterrun run`.")
    for warning in dict.fromkeys(warning for submission in submissions for warning in submission.warnings):
        output.warn(warning)
    if not dry_run:
        watching.announce(Selection(api.start_all(submissions), is_group=bool(sweep)), wait=wait, as_json=as_json)
        return
    for submission in submissions:
        if sweep:
            print(f"==> {output.plain(' '.join(submission.variant))} <==", file=sys.stderr, flush=True)
        output.print_file(submission.script)


class _WithCommand(TyperCommand):
    """Keeps the words after `--` apart. The parser would add them to the other arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


@app.command(
    cls=_WithCommand,
    epilog=examples(
        "run -- python train.py hparams/train.yaml",
        "run recovery.via=none -- python train.py",
        "run batch.size=32 -- python train.py --batch {batch_size} --accumulate {accumulation}",
        "run job.yaml --local",
    ),
)
def run(
    context: typer.Context,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[JOB.yaml] [KEY.PATH=VALUE]... [-- COMMAND]", help="The job, and what it runs."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine, without SLURM.")] = False,
    run_dir: RunFolder = None,
) -> None:
    """Train inside your own sbatch script or salloc.

    It takes the place of srun or torchrun, passes the output on, and exits with the run's result.
    """
    from clusterrun.cli.commands import foreground

    raise typer.Exit(foreground.run(arguments or (), context.meta["command"], local=local, run_dir=run_dir))


@app.command(epilog=examples("wait asr-7k2q && python score.py", "wait 48213 --json"))
def wait(run: RunOrSweep, as_json: Json = False) -> None:
    """Wait for a run's end.

    Exits with 0 if it completed, else 1. For a sweep, 0 means that every run completed.
    """
    from clusterrun.cli.commands import watching
    from clusterrun.cli.commands.selection import Selection

    watching.wait_for(Selection.named(run), as_json=as_json)


@app.command(epilog=examples("cancel asr-7k2q", "cancel 48213"))
def cancel(run: RunOrSweep) -> None:
    """End a run or a sweep for good.

    A program that can take a checkpoint takes one first.
    """
    from clusterrun.cli.commands import watching
    from clusterrun.cli.commands.selection import Selection

    watching.cancel(Selection.named(run))


@app.command(epilog=examples("resume asr-7k2q", "resume asr-7k2q resources.memory=64G --wait"))
def resume(run: RunName, overrides: Overrides = None, wait: Wait = False, as_json: Json = False) -> None:
    """Start a failed or cancelled run again.

    It goes on from its checkpoints, with the job as it was submitted and the batch that it had shrunk to.
    """
    from clusterrun import api
    from clusterrun.cli import output
    from clusterrun.cli.commands import watching
    from clusterrun.cli.commands.selection import Selection

    watching.announce(Selection([api.resume(run, overrides or (), warn=output.warn)]), wait=wait, as_json=as_json)
