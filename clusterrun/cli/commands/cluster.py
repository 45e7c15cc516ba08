"""`clusterrun cluster`: the commands about the cluster itself. Each imports what it needs, to keep --help fast."""

import contextlib
import enum
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from clusterrun.cli.commands.arguments import Json, examples
from clusterrun.errors import BadInput

app = typer.Typer(help="Describe, check and account for the cluster.", no_args_is_help=True)

ClusterFile = Annotated[
    Path | None, typer.Option("--file", "-f", help="Use this cluster file, not the ones in force.", show_default=False)
]


class Grouping(enum.Enum):
    USER = "user"
    PARTITION = "partition"
    NODE = "node"
    CAUSE = "cause"


class Form(enum.Enum):
    TABLE = "table"
    JSON = "json"
    PROMETHEUS = "prometheus"


Format = Annotated[
    Form | None,
    typer.Option("--format", help="A table unless given. prometheus is for node_exporter.", show_default=False),
]


@app.command(epilog=examples("cluster discover", "cluster discover --output /etc/clusterrun/cluster.yaml"))
def discover(
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this new file.")] = None,
) -> None:
    """Draft a cluster file from the live cluster."""
    from clusterrun.admin.discover import draft_cluster_file
    from clusterrun.backends.slurm.inventory import live_partitions
    from clusterrun.cli.commands.output_file import write_output
    from clusterrun.cli.output import print_file

    with _asking_slurm():
        draft = draft_cluster_file(live_partitions())
    if output is None:
        print_file(draft)
    else:
        path = write_output(output, draft, default_name="cluster.yaml")
        print(f"Wrote {path}. Next: clusterrun cluster check --file {path}", file=sys.stderr)


@app.command(epilog=examples("cluster check", "cluster check --file draft.yaml sbatch.account=speech"))
def check(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="What the trial jobs need, such as an account."),
    ] = None,
    file: ClusterFile = None,
) -> None:
    """Compare the cluster file with SLURM.

    It also tries each partition, and tests locks. It submits nothing, and exits with 1 on an error.
    """
    from clusterrun.cli.commands.cluster_check import check_cluster
    from clusterrun.spec.cluster_files import SITE_FILE, cluster_files, load_cluster

    overrides = list(overrides or ())
    if file is None and overrides and "=" not in overrides[0]:
        file = Path(overrides.pop(0))
    files = [file] if file else cluster_files()
    if not files:
        raise BadInput(f"There is no cluster file.\nDraft one with `clusterrun cluster discover --output {SITE_FILE}`.")
    cluster = load_cluster(files)
    print(f"Checking {' and '.join(map(str, files))}", flush=True)
    with _asking_slurm():
        sound = check_cluster(cluster, overrides)
    raise typer.Exit(0 if sound else 1)


@app.command(epilog=examples("cluster show", "cluster show --json"))
def show(file: ClusterFile = None, as_json: Json = False) -> None:
    """List the partitions that a job can name, with their limits."""
    from clusterrun.admin.discover import draft_cluster_file
    from clusterrun.backends.slurm.inventory import live_partitions
    from clusterrun.cli.views.cluster_show import print_partitions
    from clusterrun.spec.cluster import Cluster
    from clusterrun.spec.cluster_files import cluster_files, load_cluster
    from clusterrun.spec.reading.yaml_text import parse_yaml

    files = [file] if file else cluster_files()
    if files:
        cluster = load_cluster(files)
    else:
        with _asking_slurm():
            cluster = Cluster.model_validate(parse_yaml(draft_cluster_file(live_partitions()), "the draft")[0])
    if as_json:
        print(json.dumps({"version": 1, "files": list(map(str, files)), **cluster.model_dump(mode="json")}))
    else:
        print_partitions(cluster, files)


@app.command(epilog=examples("cluster top", "cluster top --format prometheus"))
def top(file: ClusterFile = None, form: Format = None, as_json: Json = False) -> None:
    """List all users' live runs, and why their GPUs are idle."""
    from clusterrun.cli.views.cluster_top import print_top
    from clusterrun.spec.cluster_files import load_cluster

    print_top(load_cluster([file] if file else None), form=_chosen_form(form, as_json))


@app.command(epilog=examples("cluster usage --since 7d --by node", "cluster usage --format prometheus"))
def usage(
    since: Annotated[str | None, typer.Option(help="A duration such as 7d, or a date such as 2026-01-31.")] = None,
    by: Annotated[Grouping, typer.Option(help="What each row stands for.")] = Grouping.USER,
    file: ClusterFile = None,
    form: Format = None,
    as_json: Json = False,
) -> None:
    """Add up GPU-hours, their utilisation, and the waste by reason.

    It also counts hangs and recoveries, and names the nodes that runs blamed, with the evidence.
    """
    from clusterrun.cli.views.cluster_usage import print_usage
    from clusterrun.spec.cluster_files import load_cluster

    print_usage(load_cluster([file] if file else None), since=since, by=by.value, form=_chosen_form(form, as_json))


def _chosen_form(form: Form | None, as_json: bool) -> str:
    if as_json and form and form is not Form.JSON:
        raise BadInput(f"--json and --format {form.value} ask for different things.\nGive one of them.")
    return "json" if as_json else (form or Form.TABLE).value


@contextlib.contextmanager
def _asking_slurm() -> Iterator[None]:
    from clusterrun.backends.errors import NotInstalled, SchedulerError

    try:
        yield
    except NotInstalled as error:
        raise BadInput(f"This command asks SLURM, but {error}.\nRun it on a login node.") from None
    except SchedulerError as error:
        print(f"clusterrun: SLURM gave no usable answer: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
