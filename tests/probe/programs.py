"""Run a program with the probe in it, loaded as a worker loads it."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import clusterrun.probe
from clusterrun.probe import slot as slots

BOOT = Path(clusterrun.probe.__file__).with_name("boot")
VERSIONS = [f"3.{minor}" for minor in range(8, 14)]


def run(code, tmp_path, *, python=(sys.executable,), probed=True, path=(), status=0):
    """The program's result, and the slots that it left."""
    channel = tmp_path / "channel"
    channel.mkdir(exist_ok=True)
    env = dict(os.environ)
    if probed:
        env |= {"CLUSTERRUN_CHANNEL": str(channel), "PYTHONPATH": os.pathsep.join(map(str, [BOOT, *path]))}
    (tmp_path / "program.py").write_text(code)
    done = subprocess.run([*python, "program.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stderr
    return done, [slots.Slot.from_buffer_copy(file.read_bytes()) for file in sorted(channel.glob("*.slot"))]


def python_of(version):
    """The command for that Python, which need have neither torch nor clusterrun. Skips the test if there is none."""
    return [_find_python(version) or pytest.skip(f"needs Python {version}"), "-B"]


@functools.cache
def _find_python(version):
    candidates = [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for path in filter(None, candidates):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return path
    return None
