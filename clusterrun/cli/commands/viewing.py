"""The commands that look at runs."""

from pathlib import Path
from typing import Annotated

import typer

from clusterrun.cli.commands.arguments import Json, RunName, complete_run, examples
from clusterrun.errors import BadInput

app = typer.Typer()


@app.command(epilog=examples("status", "status asr-7k2q --watch", "status 48213 --json"))
def status(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A run or a sweep. Default: all your runs.", autocompletion=complete_run),
    ] = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until the end.")] = False,
    show_all: Annotated[bool, typer.Option("--all", "-a", help="In a terminal, list old runs too.")] = False,
) -> None:
    """Show how runs are doing."""
    from clusterrun import api
    from clusterrun.cli.commands.selection import Selection, print_all_runs

    if run is None and not watch:
        print_all_runs(as_json=as_json, in_full=show_all)
        return
    selection = Selection(api.statuses(), is_group=True) if run is None else Selection.named(run).refreshed()
    if watch:
        from clusterrun.cli.commands import watching

        selection = watching.watch(selection, as_json=as_json)
    print(selection.as_json() if as_json else selection.as_text(in_full=show_all or run is not None))


@app.command(epilog=examples("logs asr-7k2q --follow", "logs asr-7k2q --rank 3 --attempt 1 -n 50"))
def logs(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing, across attempts.")] = False,
    rank: Annotated[
        int | None, typer.Option(metavar="N", help="Default: the culprit of a failed run, else rank 0.")
    ] = None,
    attempt: Annotated[int | None, typer.Option(metavar="N", help="Default: the latest.")] = None,
    lines: Annotated[
        int | None, typer.Option("--lines", "-n", metavar="N", min=0, help="Begin N lines before the end.")
    ] = None,
    job: Annotated[bool, typer.Option("--job", help="Print the output of `setup` and of the supervisor.")] = False,
    before: Annotated[bool, typer.Option("--before", help="Print the output of the job's `before` lines.")] = False,
    after: Annotated[bool, typer.Option("--after", help="Print the output of the job's `after` lines.")] = False,
) -> None:
    """Print a rank's log."""
    from clusterrun import api
    from clusterrun.cli.views import log_view
    from clusterrun.records.phase import PhaseName

    if job and rank is not None:
        raise BadInput("--job prints no rank's log.\nDrop --job or --rank.")
    phase = PhaseName.BEFORE if before else PhaseName.AFTER if after else None
    if phase and ((before and after) or job or rank is not None or attempt is not None):
        raise BadInput(f"--{phase} prints a log of its own.\nGive it without the options that choose another.")
    log_view.show(api.status(run), rank=rank, attempt=attempt, lines=lines, job=job, follow=follow, phase=phase)


@app.command(epilog=examples("explain asr-7k2q"))
def explain(run: RunName) -> None:
    """Say what happened, and what to try next."""
    from clusterrun import api
    from clusterrun.cli.views import explanation

    print(explanation.explain(api.status(run)))


@app.command(epilog=examples("report asr-7k2q", "report asr-7k2q --output ~/public_html/asr.html"))
def report(
    run: RunName,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="Default: ID.html, in this folder.")
    ] = None,
) -> None:
    """Write a run's story as one HTML file.

    It has a timeline, charts, the ranks side by side and each diagnosis, and needs no network.
    """
    from clusterrun import api
    from clusterrun.cli.commands.output_file import write_output
    from clusterrun.cli.report.page import render_report

    found = api.status(run)
    name = f"{Path(found.id).name}.html"
    print(f"Wrote {write_output(output or Path(), render_report(found), default_name=name, overwrite=True)}")
