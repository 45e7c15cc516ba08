"""Run a SLURM command, and tell a refusal from a controller that can't be reached."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping

from clusterrun.backends.errors import NotInstalled, Refused, SchedulerError, Unreachable

# SLURM's words for a message that was lost, and for "not now".
_UNREACHABLE = re.compile(
    r"unable to contact slurm controller|(socket|connection) timed out|connection (refused|reset|forced closed)"
    r"|zero bytes were transmitted|transport endpoint|communication (connection|shutdown) failure"
    r"|message (send|receive) failure|missing socket|in standby mode|rate limit exceeded|temporarily unavailable"
    r"|can not be altered now|problem talking to (the )?database|protocol authentication error|munge",
    re.IGNORECASE,
)
# These would change what a command prints, or hide jobs from it.
_DISPLAY_SETTINGS = ("SQUEUE_", "SINFO_", "SCONTROL_", "SACCT_", "SCANCEL_", "SLURM_TIME_FORMAT")


def error_from(words: str) -> SchedulerError:
    return Unreachable(words) if _UNREACHABLE.search(words) else Refused(words)


def require_command(name: str) -> str:
    """Its path."""
    if path := shutil.which(name):
        return path
    raise NotInstalled(f"{name} is not on PATH")


@contextlib.contextmanager
def sigterm_held_back() -> Iterator[None]:
    """Keeps SIGTERM from the commands run inside this. To end or requeue a job, SLURM signals all its processes."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run_slurm(*argv: str, stdin: str = "", env: Mapping[str, str] | None = None, timeout: float = 60) -> str:
    """The command's standard output."""
    env = {k: v for k, v in (os.environ if env is None else env).items() if not k.startswith(_DISPLAY_SETTINGS)}
    try:
        done = subprocess.run(
            argv, input=stdin, env=env, capture_output=True, encoding="utf-8", errors="surrogateescape", timeout=timeout
        )
    except FileNotFoundError as error:
        raise NotInstalled(f"{argv[0]} is not on PATH") from error
    except subprocess.TimeoutExpired as error:
        raise Unreachable(f"{argv[0]} gave no answer in {timeout:g} s") from error
    if done.returncode < 0:
        raise Unreachable(f"{argv[0]} was killed by signal {-done.returncode}")
    if done.returncode:
        raise error_from((done.stderr or done.stdout).strip() or f"{argv[0]} exited with status {done.returncode}")
    return done.stdout
