"""The reference pages and the JSON Schemas, kept in step with the models."""

import re
from operator import attrgetter
from pathlib import Path

import jsonschema
import pytest
import yaml

from clusterrun.spec.cluster import Cluster, PartitionSettings
from clusterrun.spec.job import Job
from clusterrun.spec.reading.validation import keys_of
from clusterrun.spec.sbatch.directives import FROM_RESOURCES, RESERVED
from clusterrun.spec.schema import cluster_schema, job_schema

ROOT = Path(__file__).parents[2]
JOB_PAGE, CLUSTER_PAGE, ADMINS_PAGE = (
    (ROOT / "docs" / name).read_text() for name in ("job-file.md", "cluster-file.md", "admins.md")
)
SITES = [path.read_text() for path in sorted(ROOT.glob("examples/sites/*.yaml")) if path.name != "job.yaml"]


def examples(page, language="yaml"):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def documented(page):
    """The keys in the page's tables of keys, each with its default."""
    tables = re.findall(r"^\| Key \| Default.*?\n\n", page, re.MULTILINE | re.DOTALL)
    rows = [row.split("|") for table in tables for row in table.strip().split("\n")[2:]]
    return {key: row[2].strip() for row in rows for key in re.findall(r"`(.+?)`", row[1])}


def leaves(model):
    keys = {".".join(key) for key in keys_of(model)}
    return {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}


def literal_defaults(page):
    return {key: default.strip("`") for key, default in documented(page).items() if re.fullmatch("`.+`", default)}


def test_the_job_page_lists_every_key_and_no_other():
    assert set(documented(JOB_PAGE)) == leaves(Job)


def test_the_cluster_page_lists_every_key_and_no_other():
    inherited = {f"partitions.*.{key}" for key in leaves(PartitionSettings)}
    assert set(documented(CLUSTER_PAGE)) == leaves(Cluster) - inherited | {"partitions"}


def test_the_documented_defaults_are_the_defaults(desk):
    spelt_out = [f"{key}={default}" for key, default in literal_defaults(JOB_PAGE).items()]
    assert desk.plan("", *spelt_out).job == desk.plan().job
    for key, default in literal_defaults(CLUSTER_PAGE).items():
        assert attrgetter(key)(Cluster()) == default


def test_the_job_page_lists_the_refused_directives():
    table = JOB_PAGE.partition("| Directives | Instead |")[2].partition("\n\n")[0]
    listed = {name for row in table.split("\n")[2:] for name in re.findall(r"`(.+?)`", row.split("|")[1])}
    assert listed == {*RESERVED, *FROM_RESOURCES}


@pytest.mark.parametrize("text", examples(JOB_PAGE))
def test_a_job_example_loads_without_a_warning(desk, text):
    assert desk.plan(text).warnings == ()
    jsonschema.validate(yaml.safe_load(text), job_schema())


@pytest.mark.parametrize("text", examples(CLUSTER_PAGE) + examples(ADMINS_PAGE))
def test_a_cluster_example_takes_a_job(desk, monkeypatch, text):
    monkeypatch.setenv("USER", "ada")
    assert "--account=a" in desk.directives("sbatch: {account: a}", cluster=text)


def test_the_template_example_renders(desk):
    (desk.folder / "site.j2").write_text(*examples(CLUSTER_PAGE, "jinja"))
    script = desk.script("resources: {nodes: 2}", cluster="template: site.j2")
    assert '#SBATCH --comment="clusterrun job"\n' in script
    assert "export NCCL_DEBUG=WARN\n" in script


def test_the_cluster_page_lists_every_block():
    blocks = set(re.findall(r"{% block (\w+)", (ROOT / "slurm_templates/base.sbatch.j2").read_text()))
    table = CLUSTER_PAGE.partition("| Block | Holds |")[2].partition("\n\n")[0]
    assert {name for row in table.split("\n")[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])} == blocks


@pytest.mark.parametrize("text", [*examples(CLUSTER_PAGE), *SITES, "partitions: {a: }\nrequire: account, time"])
def test_the_cluster_schema_accepts_real_files(text):
    jsonschema.validate(yaml.safe_load(text), cluster_schema())


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("resources: {time: 72:15:00, memory: 32000, nodes: '2'}\nenv: {A: 1.5, B: no}", True),
        ("setup: one line\nwatchdog: {step_timeout: auto, busy_timeout: 60}\nbatch:", True),
        ("notify: {url: 'a://b', 'on': end}\ncheckpoint: {every: 500}", True),
        ("notify: ['a://b', {command: [x, 1], 'on': [end, failure]}]", True),
        ("resorces: {}", False),
        ("resources: {nodes: two}", False),
        ("recovery: {via: sometimes}", False),
    ],
)
def test_the_job_schema_agrees_with_the_reader(desk, text, is_valid):
    text = f"command: x\n{text}"
    assert jsonschema.Draft202012Validator(job_schema()).is_valid(yaml.safe_load(text)) == is_valid
    assert (desk.plan if is_valid else desk.refusal)(text)
