"""Has Apptainer start shielded image servers where its package brings servers of its own.

It looks for those before it looks on the PATH. Only the `binary path` of its configuration can name a folder that
comes earlier, so it is given a copy of the site's configuration, which differs in that one line.
"""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from clusterrun.worker.image_servers import shield

_ANSWER_SECONDS = 30
_BINARY_PATH = re.compile(r"^[ \t]*binary path[ \t]*=[ \t]*(.*)$", re.MULTILINE)
_DEFAULT_BINARY_PATH = "$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def shield_bundled(command: str, env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Variables for Apptainer's environment. Empty where it needs no other configuration, or takes none."""
    try:
        build = _build_settings(command, env)
        if build.get("APPTAINER_SUID_INSTALL") != "0":  # a setuid installation obeys only the site's own file
            return {}
        bundled = Path(build["LIBEXECDIR"], "apptainer/bin")
        original = Path(env.get("APPTAINER_CONFIG_FILE") or build["APPTAINER_CONF_FILE"]).read_text(encoding="utf-8")
    except (OSError, KeyError, UnicodeError, subprocess.TimeoutExpired):
        return {}
    shields = folder / "bundled"
    shield(shields, str(bundled), leave_the_group=False)
    if not any(shields.iterdir()):
        return {}
    copy = folder / "apptainer.conf"
    copy.write_text(searching_first(shields, original), encoding="utf-8")
    return {"APPTAINER_CONFIG_FILE": str(copy)}


def searching_first(folder: Path, configuration: str) -> str:
    """The configuration, with `folder` in its `binary path` just before the place of Apptainer's own programs."""
    search = next(filter(None, _BINARY_PATH.findall(configuration)), _DEFAULT_BINARY_PATH)
    search = search.replace("$PATH:", f"{folder}:$PATH:", 1)  # Apptainer puts its own where $PATH stands
    return f"{_BINARY_PATH.sub('', configuration)}\nbinary path = {search}\n"


def _build_settings(command: str, env: Mapping[str, str]) -> dict[str, str]:
    reply = subprocess.run([command, "buildcfg"], env=env, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    return dict(re.findall(r"^(\w+)=(.*)$", reply.stdout, re.MULTILINE))
