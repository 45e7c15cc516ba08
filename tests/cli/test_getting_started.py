import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from clusterrun import api
from clusterrun.cli.commands.starters import copy_job, ready_made_jobs
from clusterrun.cli.main import app
from clusterrun.optional_dependencies import matching_torchaudio
from tests.cli.stage import STEPPER, paper_run

ROOT = Path(__file__).parents[2]
COMMANDS = {name: each for name, each in typer.main.get_command(app).commands.items() if name != "cluster"}


def test_the_starter_is_valid_and_never_overwritten(user):
    user.cli("init")
    starter = (user.folder / "job.yaml").read_text()
    assert "exists" in user.cli("init", expect=2).stderr
    schema = json.loads(user.cli("schema", "job").stdout)
    for text in (starter, re.sub(r"(?m)^# (?=\w+: )", "", starter)):
        (user.folder / "job.yaml").write_text(text)
        jsonschema.validate(yaml.safe_load(text), schema)
        assert api.prepare(user.folder / "job.yaml").warnings == ()
    assert "partitions" in json.loads(user.cli("schema", "cluster").stdout)["properties"]


@pytest.mark.parametrize("name", ready_made_jobs())
def test_a_ready_made_job_can_be_submitted_from_its_copy(tmp_path, name):
    advice = copy_job(name, tmp_path / "mine")
    job = api.prepare(re.search(r"clusterrun submit (\S+)", advice)[1], local=True).plan.job
    assert job.workdir == tmp_path / "mine"
    scripts = re.findall(r"[\w./]+\.py\b", str(job.command))
    assert scripts
    assert all((job.workdir / script).exists() for script in scripts)


def test_init_names_the_jobs_and_keeps_a_users_files(user):
    assert "m5" in user.cli("init", "--list").stdout
    assert "Choose from: " in user.cli("init", "m6", expect=2).stderr
    (user.folder / "train.py").write_text("mine")
    assert "train.py exists already" in user.cli("init", "m5", "-o", ".", expect=2).stderr
    assert [path.name for path in user.folder.iterdir()] == ["train.py"]


def parse(line):
    """Raises for a command line that the program would refuse."""
    _, name, *words = shlex.split(re.split(r" (?:>|&&|\||#) ", line)[0])
    return COMMANDS[name].make_context(name, words)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_and_is_in_the_manual(name):
    examples = re.findall(r"clusterrun .*", COMMANDS[name].epilog)
    assert {parse(line).info_name for line in examples} == {name}
    manual = (ROOT / "docs/commands.md").read_text()
    for line in re.findall(rf"(?m)^(?:\$ )?(clusterrun {name}\b.*)", manual):
        parse(line)
    row = re.search(rf"(?m)^\| `{name} .*", manual)[0]
    options = [each.opts[0] for each in COMMANDS[name].params if each.opts[0].startswith("--")]
    assert [option for option in options if option not in row] == []


def test_the_manual_names_every_json_field(user):
    status = json.loads(user.cli("status", paper_run(user.folder, "paper-a", ended=True).path, "--json").stdout)
    manual = (ROOT / "docs/commands.md").read_text()
    assert [name for name in [*status, *status["attempts"][0]] if f"`{name}`" not in manual] == []


def test_the_manuals_job_files_are_valid_and_its_python_runs(user):
    manual = (ROOT / "docs/commands.md").read_text()
    job_files = re.findall(r"(?s)```yaml\n(.*?)```", manual)
    assert len(job_files) > 1
    for text in job_files:
        (user.folder / "job.yaml").write_text(text)
        assert api.prepare(user.folder / "job.yaml", local=True).warnings == ()
    user.job_file(command="echo {batch_size} {accumulation}", batch={"size": 32})
    (code,) = re.findall(r"(?s)```python\n(.*?)```", manual)
    done = subprocess.run([sys.executable, "-c", code], cwd=user.folder, capture_output=True, text=True)
    assert done.stdout == "completed [None]\n", done.stderr


def test_the_shell_completes_run_ids(user):
    paper_run(user.folder, "paper-a", ended=True)
    paper_run(user.folder, "other-a", ended=True)
    env = {"_CLUSTERRUN_COMPLETE": "complete_bash", "COMP_WORDS": "clusterrun logs pa", "COMP_CWORD": "2"}
    assert user.cli(env=env).stdout.split() == ["paper-a"]


def test_the_audio_hint_never_replaces_torch():
    assert matching_torchaudio("2.5.1+cu124") == ["torchaudio==2.5.*", "torch==2.5.1"]
    assert matching_torchaudio("2.14.1") == ["torchaudio", "torch==2.14.1"]


def test_the_wheel_is_whole_and_recovers_from_a_hang_with_nothing_from_the_checkout(tmp_path):
    source, home, environment = tmp_path / "source", tmp_path / "home", tmp_path / "venv"
    for name in ("clusterrun", "jobs", "slurm_templates"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "clusterrun-runs"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = [path.relative_to(source) for path in source.glob("*/**/*") if path.is_file()]
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)

    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name.removeprefix("clusterrun/") for name in wheel.namelist()}
        wheel.extractall(packages)
    assert {str(path).removeprefix("clusterrun/") for path in files} - shipped == set()
    assert {"py.typed", "slurm_templates/base.sbatch.j2", "jobs/m5/job.yaml"} <= shipped
    # Our dependencies, as a user has them who asked for no extra.
    left_out = ("clusterrun", "__editable__", "torchaudio", "apprise")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(left_out) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)

    def cli(*arguments, expect=0):
        env = os.environ | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}
        done = subprocess.run(
            ["python", "-m", "clusterrun", *arguments], cwd=home, env=env, capture_output=True, text=True
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout + done.stderr

    home.mkdir()
    cli("init")
    shutil.copy(STEPPER, home / "train.py")
    assert "#SBATCH" in cli("submit", "job.yaml", "--dry-run")
    command = "command=python train.py --hang-at 10 --batch-size {batch_size} --accumulation {accumulation}"
    cli("submit", "job.yaml", command, "resources.gpus_per_node=0", "watchdog.step_timeout=2s", "--local", "--wait")
    assert re.search(r"completed +20 .* 16x2 +2 ", cli("status"))
    assert "32 x 1 -> 16 x 2" in " ".join(cli("explain", "job").split())
    assert cli("report", "job").startswith("Wrote job-")
    assert f"{environment}/bin/python -m pip install torchaudio" in cli("demo", expect=2).replace("'", "")
    assert "pip install apprise" in cli("submit", "job.yaml", "notify=json://127.0.0.1", "--local", expect=2)
