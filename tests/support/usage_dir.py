"""A site's `usage_dir`, and what an admin reads from it."""

import json

from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from clusterrun.cli.main import app


def make_usage_dir(parent, cluster_file):
    folder = parent / "usage"
    folder.mkdir()
    folder.chmod(0o1777)
    cluster_file.write_text(f"usage_dir: {folder}")
    return folder


def printed(*arguments):
    """By `clusterrun cluster ...`, in this process."""
    done = CliRunner().invoke(app, ["cluster", *arguments], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def as_json(*arguments):
    return json.loads(printed(*arguments, "--format", "json"))


def metrics(*arguments):
    """Each value, by the metric's name without its prefix and then the values of its labels."""
    families = text_string_to_metric_families(printed(*arguments, "--format", "prometheus"))
    samples = [sample for family in families for sample in family.samples]
    values = {(each.name.removeprefix("clusterrun_"), *each.labels.values()): each.value for each in samples}
    assert len(values) == len(samples), "node_exporter refuses a series that comes twice"
    return values
