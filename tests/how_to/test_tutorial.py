"""The tutorial as a reader follows it: its files, its commands, and the output that it and the README show."""

import re
import subprocess

import pytest

from clusterrun import api
from tests.support.manual import DOCS, all_blocks
from tests.support.user import Run

TUTORIAL = all_blocks(DOCS / "tutorial.md")
README = all_blocks(DOCS.parent / "README.md")
DIFFERS_EACH_TIME = r"first-\w{4}\b|\d\d:\d\d:\d\d|\b[\d.]+[smh]( ?\d+s)?\b"  # the run's id, times and durations


def comparable(text):
    return " ".join(re.sub(DIFFERS_EACH_TIME, "#", text).split())


def not_printed(shown, printed):
    """The lines of `shown` that are not in `printed`, however that is wrapped. `...` stands for part of a path."""
    patterns = {line: r"\S*".join(map(re.escape, comparable(line).split("..."))) for line in shown.splitlines()}
    return [line for line, pattern in patterns.items() if not re.search(pattern, comparable(printed))]


def run_commands(commands, folder):
    """What the commands printed, and the folder that they leave the reader in."""
    done = subprocess.run(["bash", "-ec", f"{commands}pwd"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    *printed, last_folder = done.stdout.splitlines()
    return "\n".join(printed) + done.stderr, folder / last_folder


@pytest.fixture
def reader(user):
    """The page's commands start the run, so it is found afterwards, for the clean-up."""
    yield user
    user.runs += [Run(user, path) for path in user.folder.glob("*/clusterrun-runs/*")]


def test_the_tutorial_prints_what_it_and_the_readme_show(reader):
    (_, installation), *blocks = TUTORIAL
    assert "pip install" in installation  # the one block that is left out: the tests' environment has all of it
    folder, outputs = reader.folder, []
    for language, text in blocks:
        if language == "sh":
            printed, folder = run_commands(text, folder)
            outputs.append(printed)
        elif language == "text":
            assert not_printed(text, outputs[-1]) == [], outputs[-1]
        else:
            (folder / text.splitlines()[0].removeprefix("# ")).write_text(text)

    (recovery,) = [text for language, text in README if language == "text"]
    assert not_printed(recovery, "\n".join(outputs)) == []
    assert "epoch 10, held-out accuracy" in "\n".join(outputs)
    assert (folder / "first.html").stat().st_size


@pytest.mark.parametrize("text", [text for language, text in TUTORIAL + README if language == "yaml"])
def test_a_newcomers_job_file_draws_no_warning(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    assert api.prepare(tmp_path / "job.yaml").warnings == ()
