"""Which cluster a command goes to. Job ids repeat across clusters, so one that goes astray hits another job."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from clusterrun.backends.slurm.commands import run_slurm

_CHOICE = "SLURM_CLUSTERS"  # every command reads it as --clusters
_USUAL_CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")


def configured_cluster() -> str | None:
    """Where commands go by default, if SLURM's configuration is in a usual place. It costs no call."""
    for path in filter(None, (os.environ.get("SLURM_CONF"), *_USUAL_CONFIGURATIONS)):
        with contextlib.suppress(OSError):
            return _name_in(Path(path).read_text(errors="replace"))
    return None


def enclosing_cluster() -> str | None:
    """That of the job which this process is part of."""
    return os.environ.get("SLURM_CLUSTER_NAME")


def is_remote(cluster: str | None) -> bool:
    if cluster is None:
        return False
    here = configured_cluster() or enclosing_cluster()
    return cluster.lower() != (here or _name_in(run_slurm("scontrol", "show", "config", env=directed_to(None))))


def directed_to(remote: str | None, env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`env`, for commands to that cluster or else to this one. Naming a cluster takes slurmdbd, even for this one."""
    return {name: value for name, value in env.items() if name != _CHOICE} | ({_CHOICE: remote} if remote else {})


def _name_in(configuration: str) -> str | None:
    found = re.search(r'(?im)^\s*ClusterName\s*=\s*"?([\w.-]+)', configuration)
    return found[1].lower() if found else None  # as SLURM reads it
