"""Whether file locks work in a folder, as a run's journal needs them to."""

import fcntl
import tempfile
from pathlib import Path

import psutil

_LOCAL_ONLY = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}  # mount options of Lustre and NFS


class NoFlock(Exception):
    """The file system has no flock, so the journal falls back on a lock file."""


def lock_problem(folder: Path) -> str | None:
    """Tries two locks on one file in `folder`. Returns why locks there can't be trusted, or None if they can.

    Raises NoFlock where there are no locks, and OSError if the folder can't be written at all.
    """
    with (
        tempfile.NamedTemporaryFile(dir=folder, prefix=".clusterrun-") as first,
        Path(first.name).open("r+b") as second,
    ):
        try:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise NoFlock(error.strerror) from error
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            options = _LOCAL_ONLY & _mount_options(folder.resolve())
            return f"it is mounted with {min(options)}, so other nodes don't see a lock" if options else None
        return "a lock there does not keep a second holder out"


def _mount_options(folder: Path) -> set[str]:
    """The options of the mount that holds `folder`: the deepest above it, and of two at one place, the later."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if not mounts:
        return set()
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return set(deepest.opts.split(","))
