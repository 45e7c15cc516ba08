"""The script's body, run by real bash; and the templates of sites."""

import os
from pathlib import Path

import pytest

from clusterrun.errors import BadInput
from clusterrun.spec.plan import load_plan
from clusterrun.spec.sbatch.script import render_local, render_sbatch

SITES = Path(__file__).parents[2] / "examples/sites"


def test_the_supervisor_sees_what_setup_set_and_where_it_went(desk):
    (desk.folder / "sub dir").mkdir()
    job = "setup: ['A=1', 'if true; then', 'B=$A$A', 'fi', 'cd sub*', 'set -eu']"
    done = desk.run(job, 'echo "$B|$CLUSTERRUN_WORKDIR|${PWD##*/}"')
    assert done.stdout == f"11|{desk.folder}/sub dir|a run's é\n"


@pytest.mark.parametrize("line", ["no-such-program 'a b'", "source none.sh", "f() { return 3; }; f", "true && false"])
def test_a_failed_setup_line_is_named_and_ends_the_job(desk, line):
    done = desk.run(f"setup: |\n  true\n  {line}\n  echo later", "echo supervisor")
    assert (done.stdout, bool(done.returncode)) == ("", True)
    assert f"setup failed with status {done.returncode} at: {line}\n" in done.stderr


def test_failures_inside_sourced_files_and_functions_are_overlooked(desk):
    (desk.folder / "env.sh").write_text("false\nhook() { false; A=1; }\nB=2\n")
    done = desk.run("setup: [source ./env.sh, hook, false || true]", "echo $A$B")
    assert (done.stdout, done.stderr) == ("12\n", "")


def test_a_sourced_file_that_sets_errexit_leaves_setup_as_it_would_any_script(desk):
    (desk.folder / "env.sh").write_text("set -euo pipefail\nA=1\n")
    assert desk.run("setup: source ./env.sh", "echo $A").stdout == "1\n"


def test_module_is_defined_where_the_shell_did_not_hand_it_down(desk, monkeypatch):
    (desk.folder / "init").mkdir()
    (desk.folder / "init/bash").write_text('module() { export LOADED="$2"; }\n')
    monkeypatch.setenv("MODULESHOME", str(desk.folder))
    for name in [name for name in os.environ if name.startswith("BASH_FUNC_module")]:
        monkeypatch.delenv(name)
    assert desk.run("setup: module load cuda", "echo $LOADED").stdout == "cuda\n"


def test_the_command_is_shown_but_is_only_a_comment(desk):
    job = "command: |\n  touch ran \\\n  x\n  #SBATCH --hold\n  touch ran\nenv: {TOKEN: hidden}\nstage: touch ran"
    script = desk.script(job)
    assert "#   touch ran \\\n#   x\n#   #SBATCH --hold\n" in script
    assert "hidden" not in script
    assert desk.run(job, "echo ok").stdout == "ok\n"
    assert not list(desk.folder.rglob("ran"))


def test_a_local_script_is_the_same_without_directives(desk):
    plan = desk.plan("setup: A=1", local=True)
    where = {"run_dir": Path("/runs/a"), "supervisor": ["x"]}
    lines = render_sbatch(plan, run_id="a", **where).split("\n")
    assert render_local(plan, **where).split("\n") == [line for line in lines if not line.startswith("#SBATCH")]


@pytest.mark.parametrize("folder", ["a%j", "a%%b", "a\\b", "a\nb"])
def test_a_run_directory_that_slurm_would_misread_is_refused(desk, folder):
    with pytest.raises(BadInput, match="--run-dir"):
        render_sbatch(desk.plan(), run_id="a", run_dir=Path("/runs", folder), supervisor=["x"])


def test_a_site_extends_the_template_by_block(desk):
    (desk.folder / "site.j2").write_bytes(
        b"{% extends default_template %}\r\n"
        b"{% block extra_directives %}\r\n{{ directive('comment', job.name ~ ' run') }}\r\n{% endblock %}\r\n"
        b"{% block after_setup %}\r\n{% include 'more.sh' %}\r\necho {{ job.notify }}\r\n{% endblock %}\r\n"
    )
    (desk.folder / "more.sh").write_text("ulimit -c 0\n")
    script = desk.script("setup: A=1\nresources: {nodes: 2}\nnotify: x://SECRET", cluster="template: site.j2")
    assert '#SBATCH --requeue\n#SBATCH --comment="job run"\n' in script
    assert "A=1\nulimit -c 0\necho ()\n" in script
    assert "first of 2 nodes" in script


BROKEN_TEMPLATES = {
    "{% extends default_template %}\n{% block launch %}": "site.j2:2: Unexpected end of template",
    "{% extends default_template %}\n{% block launch %}{{ nodez }}{% endblock %}": "site.j2:2: 'nodez' is undefined",
    "{{ job.resources.nodez }}": "site.j2:1: resources has no attribute 'nodez'",
    "{% extends 'bse.j2' %}": "there is no template bse.j2",
    "{% extends default_template %}{% block directives %}{% endblock %}": "lacks --chdir, --output, --open-mode",
    "{% extends default_template %}{% block shebang %}#!/bin/bash\nset -x\n{% endblock %}": "lacks --chdir",
    "{% extends default_template %}{% block launch %}{% endblock %}": "its last line",
}


@pytest.mark.parametrize("template", BROKEN_TEMPLATES)
def test_a_broken_template_is_explained(desk, template):
    (desk.folder / "site.j2").write_text(template)
    assert BROKEN_TEMPLATES[template] in desk.refusal(cluster="template: site.j2")


@pytest.mark.parametrize("site", ["alliance", "frontier", "jean-zay", "juwels", "lumi"])
def test_an_example_site_gives_its_golden_script(site, monkeypatch):
    """After a change that is meant, run with UPDATE_GOLDEN=1 and read the diff."""
    monkeypatch.setenv("CLUSTERRUN_CLUSTER", str(SITES / f"{site}.yaml"))
    monkeypatch.setenv("SCRATCH", "/scratch/ada")
    own = {"jean-zay": ["resources.gpu_type=v100-32g"], "frontier": ["sbatch.constraint=nvme"]}.get(site, [])
    plan = load_plan(SITES / "job.yaml", own, local=False)
    plan = plan.model_copy(update={"job": plan.job.model_copy(update={"workdir": Path("/home/ada/asr")})})
    run_dir = "/scratch/ada/clusterrun/asr-7k2q"

    script = render_sbatch(plan, run_id="asr-7k2q", run_dir=Path(run_dir), supervisor=["SUPERVISOR", run_dir])

    golden = SITES / f"{site}.sbatch"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(script)
    assert script == golden.read_text()
