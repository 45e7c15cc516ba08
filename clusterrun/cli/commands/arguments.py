"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def complete_run(incomplete: str) -> list[str]:
    from clusterrun.runs import registry

    return list(registry.all_runs(incomplete))


def examples(*lines: str) -> str:
    """An epilog for `--help`. The backspace keeps its lines from being joined."""
    return "\b\nExamples:\n" + "\n".join(f"  clusterrun {line}" for line in lines)


_RUN = "An id, its start, a SLURM job id or a run directory."
RunName = Annotated[str, typer.Argument(metavar="RUN", help=_RUN, autocompletion=complete_run)]
RunOrSweep = Annotated[str, typer.Argument(metavar="RUN", help=f"{_RUN} Or a sweep's id.", autocompletion=complete_run)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Changes to the job file.")]
RunFolder = Annotated[Path | None, typer.Option("--run-dir", metavar="DIR", help="Where the run keeps its files.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run to its end, and exit with its result.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
