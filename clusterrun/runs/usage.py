"""A site's folder of summaries, one for each attempt that has ended.

Each is a file of its own, as appends from several hosts are not atomic on NFS. It names no user: its owner is the
user, so nobody can write one for another. The folder's sticky bit keeps users from removing each other's.
"""

import contextlib
import dataclasses
import json
import math
import os
import pwd
import stat
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clusterrun.records.attempt import Attempt

VERSION = 1
_MAX_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Summary:
    run_id: str
    partition: str | None
    nodes: Sequence[str]  # their names
    blamed_nodes: Sequence[str]
    gpus: int  # on all nodes together
    seconds: float
    lost_seconds: float  # the part of `seconds` whose work was not kept
    hung: bool
    cause: str | None
    action: str | None


@dataclass(frozen=True)
class Record:
    user: str
    summary: Summary


def summarise(run_id: str, partition: str | None, attempt: Attempt) -> Summary:
    return Summary(
        run_id,
        partition,
        nodes=attempt.nodes,
        blamed_nodes=attempt.decision.exclude if attempt.decision else (),
        gpus=attempt.gpus,
        seconds=attempt.outcome.seconds,
        lost_seconds=attempt.outcome.lost_seconds,
        hung=bool(attempt.diagnosis and attempt.diagnosis.hung),
        cause=attempt.cause.value if attempt.cause else None,
        action=attempt.action.value if attempt.action else None,
    )


def record_attempt(usage_dir: Path | None, summary: Summary) -> bool:
    """Whether the summary was written. Never raises: a site's statistics must not cost a run."""
    if usage_dir is None:
        return False
    path = Path(usage_dir) / f"{int(time.time())}-{uuid.uuid4().hex}.json"
    partial = path.with_suffix(".partial")
    try:
        text = json.dumps({"version": VERSION, **dataclasses.asdict(summary)})
        with partial.open("x", encoding="utf-8") as file:
            os.fchmod(file.fileno(), 0o644)  # whatever the umask
            file.write(text + "\n")
        partial.rename(path)
    except Exception:
        with contextlib.suppress(Exception):
            partial.unlink()
        return False
    return True


def read_records(usage_dir: Path, since: float = 0) -> tuple[list[Record], int]:
    """The summaries written from `since` (Unix time) on, and how many files could not be trusted or read."""
    records: dict[tuple[int, int], Record] = {}  # by inode, so that a hard link doesn't count twice
    users: dict[int, str] = {}
    skipped = 0
    for path in sorted(usage_dir.iterdir()):
        written = path.name.partition("-")[0]
        if path.suffix != ".json" or (written.isdecimal() and int(written) < since):
            continue
        try:
            status, summary = _read(path)
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
            skipped += 1
            continue
        if status.st_uid not in users:
            users[status.st_uid] = _user_name(status.st_uid)
        records[status.st_dev, status.st_ino] = Record(users[status.st_uid], summary)
    return list(records.values()), skipped


def folder_problem(usage_dir: Path) -> str | None:
    """Why the folder can't serve all users safely, if it can't."""
    try:
        mode = usage_dir.stat().st_mode
    except OSError as error:
        return f"{usage_dir}: {error.strerror}. Create it with `install -d -m 1777 {usage_dir}`."
    if not stat.S_ISDIR(mode):
        return f"{usage_dir} is not a folder. Name one."
    if not mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"only its owner can write to {usage_dir}. Run `chmod 1777 {usage_dir}`."
    if not mode & stat.S_ISVTX:
        return f"users can remove each other's summaries from {usage_dir}. Run `chmod +t {usage_dir}`."
    return None


def _read(path: Path) -> tuple[os.stat_result, Summary]:
    # Any user can put anything here: a link to another's file, a pipe that never ends.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise ValueError("not a file that only its owner can write")
        data = json.loads(file.read(_MAX_BYTES))
    if data["version"] != VERSION:
        raise ValueError("another version")
    return status, Summary(
        run_id=_text(data["run_id"]),
        partition=None if data["partition"] is None else _text(data["partition"]),
        nodes=_texts(data["nodes"]),
        blamed_nodes=_texts(data["blamed_nodes"]),
        gpus=int(_amount(data["gpus"])),
        seconds=_amount(data["seconds"]),
        lost_seconds=_amount(data["lost_seconds"]),
        hung=data["hung"] is True,
        cause=None if data["cause"] is None else _text(data["cause"]),
        action=None if data["action"] is None else _text(data["action"]),
    )


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():  # it will reach an admin's terminal
        raise ValueError("not printable text")
    return value


def _texts(values: Any) -> tuple[str, ...]:
    if not isinstance(values, list):
        raise ValueError("not a list")
    return tuple(map(_text, values))


def _amount(value: Any) -> float:
    if not math.isfinite(value) or not 0 <= value < 1e9:
        raise ValueError("not an amount")
    return float(value)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
