"""Puts files into `usage_dir`. Each record is a file of its own, as appends from several hosts are not atomic on NFS.

A call can last for as long as the file system likes. A job makes it on a side thread, or with `within_limit`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from clusterrun.runs.usage.formats import VERSION, Blame, Holding, Summary

PATIENCE_SECONDS = 2.0


def dated_name(suffix: str, token: str = "") -> str:
    """A name that begins with the time, so that `--since` need not open the file."""
    return f"{int(time.time())}-{token or new_token()}{suffix}"


def new_token() -> str:
    """Nobody can guess it, and take a name that is made of it first."""
    return uuid.uuid4().hex


def publish(path: Path, record: Summary | Holding | Blame) -> bool:
    """Whether the file was written. Never raises: a site's statistics must not cost a run."""
    partial = path.with_name(f"{new_token()}.partial")
    try:
        text = json.dumps({"version": VERSION, **dataclasses.asdict(record)})
        with partial.open("x", encoding="utf-8") as file:
            os.fchmod(file.fileno(), 0o644)  # whatever the umask
            file.write(text + "\n")
        partial.rename(path)
    except Exception:
        with contextlib.suppress(Exception):
            partial.unlink()
        return False
    return True


def within_limit(work: Callable[[], object]) -> None:
    """Does the work, but waits only a moment for it. What is not done by then goes on until the process ends."""

    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    with contextlib.suppress(RuntimeError):  # no memory for a thread
        thread.start()
        thread.join(PATIENCE_SECONDS)
