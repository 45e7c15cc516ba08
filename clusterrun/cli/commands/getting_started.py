"""The commands that get a user started."""

import enum
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from clusterrun.cli.commands.arguments import RunFolder, examples

app = typer.Typer()


class FileKind(enum.Enum):
    JOB = "job"
    CLUSTER = "cluster"


def _complete_job(incomplete: str) -> list[str]:
    from clusterrun.cli.commands.starters import ready_made_jobs

    return [name for name in ready_made_jobs() if name.startswith(incomplete)]


@app.command(epilog=examples("init", "init --list", "init m5 --output keywords"))
def init(
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="A ready-made job to copy out.", autocompletion=_complete_job)
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="Default: job.yaml, or a folder named after JOB."),
    ] = None,
    list_jobs: Annotated[bool, typer.Option("--list", help="List the ready-made jobs.")] = False,
) -> None:
    """Write a job file, or copy out a ready-made job."""
    from clusterrun.cli.commands import starters

    if list_jobs:
        print(starters.listing())
    elif job is None:
        print(starters.write_starter(output or Path()))
    else:
        print(starters.copy_job(job, output))


@app.command("import", epilog=examples("import train.sbatch > job.yaml"))
def import_script(script: Annotated[Path, typer.Argument(metavar="SCRIPT.sbatch", help="An sbatch script.")]) -> None:
    """Turn an sbatch script into a job file.

    A line that may mean something else there is listed under `unsettled`, for you to settle before `submit`.
    """
    from clusterrun.cli import output
    from clusterrun.importer.convert import import_sbatch

    imported = import_sbatch(script)
    output.print_file(imported.text)
    for note in imported.notes:
        output.warn(output.plain(note))
    if imported.unsettled:
        marks = "".join(f"\n  {mark}" for mark in imported.unsettled)
        output.warn(output.plain(f"`submit` will refuse this job until you have settled these lines:{marks}"))
    if imported.line_change:
        print(output.plain(str(imported.line_change)), file=sys.stderr)


@app.command(epilog=examples("demo"))
def demo(run_dir: RunFolder = None) -> None:
    """Watch a hang and its recovery, on this machine."""
    from clusterrun.cli.commands import demo

    demo.run(run_dir)


@app.command(epilog=examples("schema job > job.schema.json", "schema cluster > cluster.schema.json"))
def schema(kind: Annotated[FileKind, typer.Argument(metavar="[job|cluster]")] = FileKind.JOB) -> None:
    """Print a JSON Schema of the job or cluster file.

    With it, an editor completes and checks the file's keys.
    """
    from clusterrun.spec.schema import cluster_schema, job_schema

    print(json.dumps(job_schema() if kind is FileKind.JOB else cluster_schema(), indent=2))
