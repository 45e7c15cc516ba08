"""The processes that serve an image's files through FUSE. They must outlive the program, which runs from those files.

SLURM signals every process of a job that it preempts or cancels. That would take the image away just as the program
begins to save: a server quits on SIGTERM, and enroot kills its own on SIGCONT.
"""

from __future__ import annotations

import contextlib
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePath

import psutil

_SERVERS = ("squashfuse", "squashfuse_ll", "fuse-overlayfs", "fuse2fs", "gocryptfs")
_ENROOTS_KEEPER = "fuse-shim"  # the parent of its servers, and a child of the program


def serves_an_image(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error, IndexError):
        return PurePath(process.cmdline()[0]).name in (*_SERVERS, _ENROOTS_KEEPER)
    return False


def without_image_servers(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    return [process for process in processes if not serves_an_image(process)]


def shield(folder: Path, path: str, *, leave_the_group: bool) -> str:
    """Fills `folder` with scripts that start each server deaf to SIGTERM. Returns a PATH on which they come first.

    With `leave_the_group`, a server also leaves its keeper's process group, and it is for the worker to end it.
    """
    setsid = shutil.which("setsid", path=path) if leave_the_group else None
    folder.mkdir()
    for name in _SERVERS:
        if server := shutil.which(name, path=path):
            command = shlex.join([setsid, server] if setsid else [server])
            # libfuse sets no handler for a signal that is ignored.
            (folder / name).write_text(f"#!/bin/sh\ntrap '' TERM\nexec {command} \"$@\"\n")
            (folder / name).chmod(0o700)
    return f"{folder}:{path}"
