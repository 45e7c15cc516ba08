"""A user's PYTHONPATH, user site and working directory are for their program. clusterrun's processes ignore them."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from clusterrun.interpreter import REQUIRED_MODULES, own_python
from tests.install.environments import (
    ROOT,
    Environment,
    broken_packages,
    entries_of,
    imported_from,
    light_dependencies,
    link,
    requirements_of,
)
from tests.support.user import Run
from tests.support.waiting import until

SHOWS_ITS_PATH = 'echo "$PYTHONPATH"'


@pytest.fixture
def broken(tmp_path):
    """Our dependencies, what they import only if it is there, and standard modules that have old backports."""
    modules = [*REQUIRED_MODULES, "apprise", "numpy", "linkify_it", "dataclasses", "argparse"]
    return broken_packages(tmp_path / "broken", modules)


@pytest.fixture
def hook():
    """A web hook on this machine: its URL, and the paths that were posted to."""
    posts = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            posts.append(self.path)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}/told", posts
        server.shutdown()


def put_clusterrun_in(folder):
    """As a wheel lays it out, with the jobs and the templates inside the package."""
    package = folder / "clusterrun"
    shutil.copytree(ROOT / "clusterrun", package)
    for name in ("jobs", "slurm_templates"):
        (package / name).symlink_to(ROOT / name)
    return folder


def run_to_the_end(user, python, env, **job):
    """Submits with `python -m clusterrun`, and returns the run once it has completed."""
    argv = [python, "-m", "clusterrun", "submit", user.job_file(**job), "--local", "--json"]
    done = subprocess.run(argv, cwd=user.folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = Run(user, Path(json.loads(done.stdout)["run_dir"]))
    user.runs.append(run)
    run.finish("completed")
    return run


def path_of_the_program(run):
    """Without the probe's folder, which comes first."""
    return run.log().strip().partition(os.pathsep)[2]


def test_the_list_of_modules_agrees_with_the_dependencies():
    providers = metadata.packages_distributions()
    listed = {canonicalize_name(package) for module in REQUIRED_MODULES for package in providers[module]}
    only_programs = {"torch", "py-spy"}
    assert requirements_of("clusterrun") - only_programs <= listed <= light_dependencies()


def test_no_process_of_ours_imports_from_pythonpath_and_the_program_gets_it_whole(slurm, user, broken, hook):
    url, posts = hook
    path = f"{broken}::relative"
    env = {"PYTHONPATH": path}

    def submit(*options, **job):
        done = user.cli("submit", user.job_file(resources={"gpus_per_node": 0}, **job), *options, "--json", env=env)
        user.runs.append(Run(user, Path(json.loads(done.stdout)["run_dir"])))
        return user.runs[-1]

    # On two nodes, so that they are checked, and in a workdir with the same modules.
    first = submit("resources.nodes=2", command="until [ -e ../go ]; do sleep 0.1; done", workdir=str(broken))
    second = submit("--after", first.path, command=SHOWS_ITS_PATH, notify=url, setup="export PYTHONHOME=/no/such")
    assert "clusterrun.control.gate" in second.dir.script.read_text()
    (user.folder / "go").touch()
    second.finish("completed")

    assert until(lambda: posts) == ["/told"]
    assert path_of_the_program(second) == path
    for command in ("status", "explain", "report"):
        user.cli(command, second.path, env=env)
    user.cli("cluster", "show", env=env)
    assert imported_from(broken) == []


def test_python_m_ignores_modules_in_the_working_directory(broken):
    done = subprocess.run([sys.executable, "-m", "clusterrun", "schema"], cwd=broken, capture_output=True, text=True)
    assert "command" in json.loads(done.stdout)["properties"]
    assert imported_from(broken) == []


@pytest.mark.parametrize("what", [["-u", "-m", "yaml.error"], ["-c", "import yaml"]])
def test_a_process_of_ours_that_starts_in_the_workdir_ignores_its_modules(broken, what):
    subprocess.run([*own_python(in_workdir=True), *what], cwd=broken, check=True)
    assert imported_from(broken) == []


def test_a_program_that_imports_clusterrun_keeps_its_path(user, tmp_path):
    code = (
        "import sys; before = list(sys.path); import clusterrun, clusterrun.cli.main, clusterrun.api; "
        "clusterrun.api.prepare('job.yaml'); print(sys.path == before)"
    )
    user.job_file(command="python train.py")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "mine")}
    done = subprocess.run([sys.executable, "-c", code], cwd=user.folder, env=env, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_a_clusterrun_that_is_only_on_pythonpath_works_whatever_setup_does_to_that(user, tmp_path, broken):
    bare = Environment(tmp_path / "bare")
    target = put_clusterrun_in(tmp_path / "target")  # as `pip install --target` leaves it
    link(entries_of(light_dependencies() - {"pyyaml"}), target)
    link(entries_of(["pyyaml"]), tmp_path / "of_a_module")
    another_pydantic = broken_packages(tmp_path / "another", ["pydantic"])
    env = {"PYTHONPATH": f"{another_pydantic}:{target}:{tmp_path / 'of_a_module'}"}

    setup = f"export PYTHONPATH={broken} PYTHONHOME=/no/such"
    run = run_to_the_end(user, bare.python, env, command=SHOWS_ITS_PATH, setup=setup)

    assert path_of_the_program(run) == str(broken)
    assert imported_from(another_pydantic) == imported_from(broken) == []


def test_a_dependency_that_pip_left_to_a_loaded_module_is_taken_from_there_and_no_other(user, tmp_path):
    partial = Environment(tmp_path / "partial", entries_of(light_dependencies() - {"psutil"}))
    put_clusterrun_in(partial.packages)
    module = broken_packages(tmp_path / "module", ["pydantic", "yaml"])
    link(entries_of(["psutil"]), module)

    run_to_the_end(user, partial.python, {"PYTHONPATH": str(module)}, command="true", setup="unset PYTHONPATH")
    assert imported_from(module) == []


@pytest.fixture
def no_venv(tmp_path):
    """An interpreter like conda's, which puts the user site before its own packages: its command, and their folder."""
    prefix = tmp_path / "prefix"
    library = Path(os.__file__).parent
    packages = prefix / "lib" / library.name / "site-packages"
    link(entries_of(light_dependencies()), packages)
    for entry in library.iterdir():
        if entry.name != packages.name:
            (packages.parent / entry.name).symlink_to(entry)
    (prefix / "bin").mkdir()
    python = shutil.copy(Path(sys.executable).resolve(), prefix / "bin/python")
    if subprocess.run([python, "-I", "-c", "import msgspec"], capture_output=True).returncode:
        pytest.skip("this Python can't be moved to another prefix")
    return python, packages


def user_site(base):
    return base / "lib" / Path(os.__file__).parent.name / "site-packages"


def test_a_user_site_is_ignored(user, tmp_path, no_venv):
    python, packages = no_venv
    put_clusterrun_in(packages)
    broken = broken_packages(user_site(tmp_path / "local"), REQUIRED_MODULES)
    env = {"PYTHONUSERBASE": str(tmp_path / "local")}

    run_to_the_end(user, python, env, command="true")
    assert imported_from(broken) == []
    subprocess.run([python, "-c", "import yaml"], env=os.environ | env, capture_output=True)
    assert imported_from(broken) == ["yaml"], "the user site does come first for any other program"


def test_a_clusterrun_in_the_user_site_works(user, tmp_path, no_venv):
    python, _ = no_venv
    put_clusterrun_in(user_site(tmp_path / "local"))
    run = run_to_the_end(user, python, {"PYTHONUSERBASE": str(tmp_path / "local")}, command="echo trained")
    assert run.log() == "trained\n"
