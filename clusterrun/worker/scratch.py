"""The private folder in memory that a node's workers share with one another and with their programs."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

import clusterrun.probe
from clusterrun.runs.live.orders import Launch
from clusterrun.worker import tree


class Scratch:
    def __init__(self, launch: Launch, task: int) -> None:
        node_rank = task // launch.tasks_per_node
        self.path = memory_folder() / f"clusterrun-{launch.run_key}-{launch.attempt}-{launch.token}-{node_rank}"
        self.channel = self.path / f"task-{task}"
        # A copy, so that a container sees it too, and an upgrade of clusterrun doesn't change it under a running job.
        # Its path outlives the folder, in whatever inherits PYTHONPATH: nobody else may know enough to make it anew.
        source = Path(clusterrun.probe.__file__).parent
        copy = self.channel / os.urandom(8).hex() / "probe"
        self._probe = {copy / file.relative_to(source): file.read_bytes() for file in source.rglob("*.py")}
        self.probe_boot = copy / "boot"
        self._furnish()

    def usable(self) -> bool:
        """Ask before each use: systemd empties /dev/shm at the user's last logout, and anyone may take the name."""
        try:
            if not (_is_private(self.path) and self.channel.exists()):
                self._furnish()
        except OSError:
            return False
        return True

    def _furnish(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(self.path):
            raise PermissionError(f"{self.path} is not this user's private folder")
        for path, source in self._probe.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(source)


def sweep(run_key: str, *, up_to_attempt: int) -> None:
    """Remove what this run's killed workers left on this node: their programs and their folders."""

    def is_stale(folder: Path) -> bool:
        parts = folder.name.split("-")
        ours = len(parts) == 5 and parts[:2] == ["clusterrun", run_key] and parts[2].isdecimal()
        return ours and int(parts[2]) <= up_to_attempt

    tree.kill(tree.marked(lambda channel: is_stale(channel.parent)))
    for folder in memory_folder().glob(f"clusterrun-{run_key}-*"):
        if is_stale(folder) and _is_private(folder):
            shutil.rmtree(folder, ignore_errors=True)


def memory_folder() -> Path:
    return Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else Path(tempfile.gettempdir())


def _is_private(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        status = folder.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return False
