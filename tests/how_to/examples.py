"""Submits a job file of docs/how-to.md, with one of programs/ as its train.py."""

import shutil
from pathlib import Path

import yaml

from clusterrun import api

PROGRAMS = Path(__file__).with_name("programs")


def submit_example(user, text, program, *overrides, local):
    """The job as it stands in the manual must draw no warning."""
    shutil.copy(PROGRAMS / f"{program}.py", user.folder / "train.py")
    job = yaml.safe_load(text)
    assert api.prepare(user.job_file(**job)).warnings == ()
    return user.submit(*overrides, local=local, **job)
