"""The tree of commands. Each command imports what it needs itself, so that `--help` stays quick."""

from typing import Annotated

import typer

from clusterrun.cli.commands import cluster, getting_started, runs, viewing
from clusterrun.cli.commands.arguments import examples

app = typer.Typer(
    help="Keeps PyTorch training alive on SLURM: sees a hang, saves a checkpoint, resumes at a smaller batch.",
    epilog=examples("demo", "init", "submit job.yaml --wait", "status"),
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (runs, viewing, getting_started):
    app.add_typer(commands.app)
app.add_typer(cluster.app, name="cluster")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"clusterrun {metadata.version('clusterrun')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    pass  # typer takes the program's own options from this signature
