"""What this environment lacks, of torch and of clusterrun's extras, and the commands that install it."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from clusterrun.interpreter import folders_of_a_job, holds

_MODULES = {"audio": ("torchaudio", "soundfile", "numpy"), "notify": ("apprise",)}
_FIRST_UNPAIRED_TORCH = (2, 11)  # before it, each torchaudio works with the torch of its own number alone


def install_command(extra: str) -> str | None:
    """None where nothing is missing. It names the packages: clusterrun itself may have come from anywhere."""
    # Audio is read by a job's program, which also has the user's PYTHONPATH. Notices are sent by clusterrun itself.
    is_there = _a_job_finds if extra == "audio" else importlib.util.find_spec
    missing = [name for name in _MODULES[extra] if not is_there(name)]
    if not missing:
        return None
    if "torchaudio" in missing and (torch_version := version_for_a_job("torch")):
        missing[:1] = matching_torchaudio(torch_version)
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *missing])
    if shutil.which("uv"):
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *missing])
    python = shlex.quote(sys.executable)
    return f"{python} -m ensurepip && {python} -m pip install {shlex.join(missing)}"


def has_torch() -> bool:
    """Whether a job that runs this interpreter can import torch. In a light install it can't."""
    return _a_job_finds("torch")


def full_install_command(wanted_extra: str) -> str:
    """For a user to run in an environment of their own. Where there is no such extra, it names `audio`."""
    ours = metadata.distribution("clusterrun")
    extra = wanted_extra if wanted_extra in ours.metadata.get_all("Provides-Extra", []) else "audio"
    return shlex.join(["pip", "install", f"{_checkout(ours)}[{extra}]"])


def version_for_a_job(package: str) -> str | None:
    """The version that a job gets if it runs this interpreter. None if it is not installed."""
    found = metadata.distributions(name=package, path=folders_of_a_job())
    return next((each.version for each in found), None)


def _a_job_finds(module: str) -> bool:
    return bool(importlib.util.find_spec(module)) or holds(folders_of_a_job(), module)


def _checkout(installed: metadata.Distribution) -> str:
    """The folder that pip installed it from, if this user can read that. Otherwise words that stand for it."""
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    folder = Path(unquote(urlparse(origin.get("url", "")).path))
    if folder.is_absolute() and os.access(folder / "pyproject.toml", os.R_OK):
        return str(folder)
    return "/path/to/the/checkout"


def matching_torchaudio(torch_version: str) -> list[str]:
    """Requirements that leave the user's torch as it is."""
    major, minor = map(int, re.findall(r"\d+", torch_version)[:2])
    torchaudio = "torchaudio" if (major, minor) >= _FIRST_UNPAIRED_TORCH else f"torchaudio=={major}.{minor}.*"
    return [torchaudio, f"torch=={torch_version.split('+')[0]}"]
