"""Every public name of a release still works. Today's version may have more."""

import importlib
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.release.storage import unpack
from tests.release.surface import command_lines, describe_value, differences, schema_keys


@pytest.fixture
def released(user, release, monkeypatch):
    monkeypatch.setenv("CLUSTERRUN_CLUSTER", str(user.folder / "cluster.yaml"))
    return unpack(release, "names", user.folder)


def test_commands_and_flags(user, released):
    today = command_lines(lambda *command: user.cli(*command, "--help").stdout)
    assert set(released["command_lines"]) - set(today) == set()


def test_the_ready_made_jobs_and_the_manifest_checker(user, released):
    assert set(released["ready_made_jobs"]) - set(user.cli("init", "--list").stdout.split()) == set()
    usage = subprocess.check_output([sys.executable, "-m", "clusterrun.jobs.manifests", "--help"], text=True)
    assert set(released["manifest_flags"]) - set(re.findall(r"--[\w-]+", usage)) == set()


@pytest.mark.parametrize("kind", ["job", "cluster"])
def test_keys_and_the_words_that_they_take(user, released, kind):
    today = schema_keys(json.loads(user.cli("schema", kind).stdout))
    assert set(released["keys"][kind]) - set(today) == set()


def test_a_cluster_file_means_the_same(user, released):
    assert differences(released["cluster_show"], json.loads(user.cli("cluster", "show", "--json").stdout)) == []


def test_a_job_gets_the_same_directives_and_every_template_block(user, released):
    def lines(script):
        return {line for line in script.splitlines() if line.startswith("#SBATCH") or "SITE" in line}

    script = user.cli("submit", "every-key.yaml", "--run-dir", "run", "--dry-run").stdout
    # A run's id is made from the path of its directory.
    run_id = re.compile(r"queued-\w{4}")
    assert lines(run_id.sub("ID", released["script"])) - lines(run_id.sub("ID", script)) == set()


def test_python_names_and_signatures(released):
    for module, exports in released["modules"].items():
        assert differences(exports, importlib.import_module(module), module) == []


def thing(**changes):
    def call(run, timeout=None, *, local=False): ...

    return SimpleNamespace(**{"call": call, "events": [{"event": "created"}], "hung": False} | changes)


CHANGES = {  # today's object, and whether it breaks a user of the released one
    "a new attribute": (thing(more=1), False),
    "a new item": (thing(events=[{"event": "created", "more": 1}]), False),
    "a new optional parameter": (thing(call=lambda run, timeout=None, more=1, *, local=False: None), False),
    "a lost attribute": (SimpleNamespace(call=thing().call, hung=False), True),
    "an item that became an attribute": (thing(events=[SimpleNamespace(event="created")]), True),
    "a shorter list": (thing(events=[]), True),
    "another value": (thing(events=[{"event": "made"}]), True),
    "a flag that became a number": (thing(hung=0), True),
    "a lost parameter": (thing(call=lambda run, timeout=None: None), True),
    "a moved parameter": (thing(call=lambda run, more=1, timeout=None, *, local=False: None), True),
    "another default": (thing(call=lambda run, timeout=5, *, local=False: None), True),
    "a new required parameter": (thing(call=lambda run, timeout=None, *, more, local=False: None), True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_comparison_allows_additions_and_nothing_else(change):
    today, breaks = CHANGES[change]
    assert bool(differences(describe_value(thing()), today)) == breaks
