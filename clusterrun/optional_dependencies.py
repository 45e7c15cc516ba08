"""The command that installs one of clusterrun's extras into this very environment."""

from __future__ import annotations

import importlib.util
import re
import shlex
import shutil
import sys
from importlib import metadata

_MODULES = {"audio": ("torchaudio", "soundfile", "numpy"), "notify": ("apprise",)}
_FIRST_UNPAIRED_TORCH = (2, 11)  # before it, each torchaudio works with the torch of its own number alone


def install_command(extra: str) -> str | None:
    """None where nothing is missing. It names the packages: clusterrun itself may have come from anywhere."""
    missing = [name for name in _MODULES[extra] if not importlib.util.find_spec(name)]
    if not missing:
        return None
    if "torchaudio" in missing and importlib.util.find_spec("torch"):
        missing[:1] = matching_torchaudio(metadata.version("torch"))
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *missing])
    if shutil.which("uv"):
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *missing])
    python = shlex.quote(sys.executable)
    return f"{python} -m ensurepip && {python} -m pip install {shlex.join(missing)}"


def matching_torchaudio(torch_version: str) -> list[str]:
    """Requirements that leave the user's torch as it is."""
    major, minor = map(int, re.findall(r"\d+", torch_version)[:2])
    torchaudio = "torchaudio" if (major, minor) >= _FIRST_UNPAIRED_TORCH else f"torchaudio=={major}.{minor}.*"
    return [torchaudio, f"torch=={torch_version.split('+')[0]}"]
