"""A site has installed clusterrun without torch. Its users have only a link to the command."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from clusterrun.interpreter import REQUIRED_MODULES
from tests.frameworks import toys
from tests.install import environments
from tests.install.environments import ROOT, broken_packages, imported_from
from tests.support.own_script import script
from tests.support.user import DONE, User, program, story

pytestmark = pytest.mark.xdist_group("light install")  # so that its environments are made once

NOTICE = "is clusterrun's own Python, without torch. Activate your own environment"


class SiteUser(User):
    def cli(self, *arguments, expect=0, env=None):
        argv = ["clusterrun", *map(str, arguments)]
        done = subprocess.run(argv, cwd=self.folder, env=os.environ | (env or {}), capture_output=True, text=True)
        assert done.returncode == expect, f"{done.stdout}\n{done.stderr}"
        return done

    def _submit(self, *arguments):
        return self.cli("submit", *arguments).stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return environments.light_install(tmp_path_factory.mktemp("light"), {"PATH": os.defpath})


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return environments.environment_of_a_program(tmp_path_factory.mktemp("own"))


@pytest.fixture
def user(site, tmp_path, tmp_path_factory, monkeypatch):
    """No py-spy is on this user's PATH, and `python` is found only where a worker adds the install's own."""
    links = tmp_path_factory.mktemp("bin")
    (links / "clusterrun").symlink_to(site.bin / "clusterrun")
    for folder in [folder for folder in map(Path, os.get_exec_path()) if folder.is_dir()]:
        for path in folder.iterdir():
            if not path.name.startswith(("python", "py-spy")) and not (links / path.name).is_symlink():
                (links / path.name).symlink_to(path)
    monkeypatch.setenv("PATH", str(links))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    person = SiteUser(tmp_path)
    yield person
    person.clean_up()


def one_line(text):
    return " ".join(text.split())


def test_a_framework_in_another_environment_is_rescued_and_shrunk(slurm, user, own, tmp_path):
    usage = tmp_path / "usage"
    usage.mkdir()
    usage.chmod(0o1777)
    cluster_file = Path(os.environ["CLUSTERRUN_CLUSTER"])
    cluster_file.write_text(user.cli("cluster", "discover").stdout + f"usage_dir: {usage}\n")
    user.cli("cluster", "check")
    assert "gpu*" in user.cli("cluster", "show").stdout

    run = user.submit(
        command=f"python {toys.PROGRAMS}/with_lightning.py",
        setup=[f"source {own.bin}/activate"],
        env=toys.environment("lightning", {"faults": {"1": ["raised OOM", "last", 2]}}),
        resources={"nodes": 2, "gpus_per_node": 0},
    )
    status = run.finish("completed")

    assert [(cause, action) for cause, _, action in story(status)] == [("out_of_memory", "shrink"), (None, None)]
    toy = toys.Toy(user.folder)
    assert toy.redone() == [0]
    assert [toy.largest_pass(attempt) for attempt in (1, 2)] == [32, 16]
    assert NOTICE not in run.log()
    assert "completed" in user.cli("status").stdout
    assert "out_of_memory" in user.cli("explain", run.path).stdout
    assert user.cli("report", run.path).stdout.startswith("Wrote ")
    assert "out_of_memory" in user.cli("cluster", "usage", "--by", "cause").stdout


def test_run_in_a_users_script_finds_a_hang_and_a_stack_that_only_py_spy_can_read(slurm, user, own):
    watched = f"clusterrun run watchdog.step_timeout=3s -- {program('unmodified', 'stopped')}"
    job = script(slurm, user, f"source {own.bin}/activate", watched, directives="--nodes=2 --ntasks-per-node=1")
    job.submit()
    run = job.await_run()
    status = run.finish("completed")

    assert story(status) == [("killed", [1], "restart"), DONE]
    if os.geteuid() == 0:  # others may be forbidden to use ptrace
        assert "in fault_before_forward" in user.cli("explain", run.path).stdout


def test_a_job_that_gets_the_installs_python_is_told_so(user):
    (user.folder / "train.py").write_text("import torch\n")
    job_file = user.job_file(command="python train.py", before=["python -c pass"])
    warning = user.cli("submit", job_file, "--dry-run").stderr
    assert "runs `python`, which here is clusterrun's own, without torch" in one_line(warning)

    run = user.submit(local=True, command="python train.py", before=["python -c pass"], setup=["true"])
    run.finish("failed")
    assert NOTICE in run.log().splitlines()[0]
    assert NOTICE in user.cli("logs", run.path, "--before").stdout
    assert NOTICE in one_line(user.cli("explain", run.path).stdout)


def test_a_job_with_an_environment_of_its_own_is_not_warned(user, own):
    job_file = user.job_file(command="python train.py")
    activated = {"PATH": f"{own.bin}{os.pathsep}{os.environ['PATH']}"}
    assert user.cli("submit", job_file, "--dry-run", env=activated).stderr == ""
    assert user.cli("submit", job_file, "--dry-run", env={"PYTHONPATH": str(own.packages)}).stderr == ""
    assert user.cli("submit", job_file, f"setup=source {own.bin}/activate", "--dry-run").stderr == ""


def test_what_needs_torch_says_so_and_never_points_at_the_sites_environment(user, site):
    checkout = site.folder.with_name("checkout")
    told = {
        "audio": user.cli("demo", expect=2).stderr,
        "lightning": user.cli("init", "lightning").stdout,
    }
    for extra, text in told.items():
        assert "has no torch" in text
        assert f"pip install '{checkout}[{extra}]'" in text
        assert str(site.folder) not in text
    assert f"{checkout}[audio]" in user.cli("init", "m5").stdout

    argv = [site.python, "-c", "import clusterrun.training"]
    done = subprocess.run(argv, cwd=user.folder, capture_output=True, text=True)
    assert "clusterrun.training needs torch" in done.stderr.splitlines()[-1]


def test_the_command_survives_what_ends_python_itself(user, tmp_path):
    broken = broken_packages(tmp_path / "broken", [*REQUIRED_MODULES, "clusterrun", "enum", "sitecustomize"])
    hostile = {"PYTHONPATH": str(broken), "PYTHONHOME": "/no/such/python"}
    job_file = user.job_file(command='echo "$PYTHONHOME $PYTHONPATH"')
    done = user.cli("submit", job_file, "--local", "--wait", "--json", env=hostile)

    logged = user.cli("logs", json.loads(done.stdout)["id"]).stdout
    assert logged.startswith("/no/such/python ")
    assert logged.rstrip().endswith(f"{os.pathsep}{broken}")
    assert imported_from(broken) == []


def test_a_script_that_pip_starts_through_sh_is_isolated_too(tmp_path):
    isolated = runpy.run_path(str(ROOT / "install/light.py"))["isolated"]
    command = tmp_path / "command"
    body = "import sys; print(sys.flags.isolated, sys.argv[1:])\n"
    command.write_text(isolated(f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''\n{body}"))
    assert subprocess.run(["sh", command, "a b"], capture_output=True, text=True).stdout == "1 ['a b']\n"


def test_the_installer_leaves_a_folder_with_other_things_alone(tmp_path):
    (tmp_path / "data").touch()
    done = subprocess.run([sys.executable, ROOT / "install/light.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "neither empty nor a virtual environment" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
