"""The `clusterrun` command. Each command imports what it needs itself, so that `--help` stays quick."""

import os
import sys
from typing import Annotated

import typer

from clusterrun.cli.commands import cluster, getting_started, runs, viewing
from clusterrun.cli.commands.arguments import examples
from clusterrun.errors import BadInput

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


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="clusterrun")
    except BadInput as error:
        _refuse(str(error))
    except OSError as error:  # such as a run directory that is deleted under `wait`
        _refuse(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except UnicodeEncodeError as error:
        _refuse(f"{error.object!a} can't be written in {error.encoding}.\nUse a UTF-8 locale, such as LC_ALL=C.UTF-8.")
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # as in `clusterrun status | true`, where Python's own flush would complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse(text: str) -> None:
    print(f"clusterrun: {text}", file=sys.stderr)
    sys.exit(2)
