"""Reads `usage_dir`. Any user can put anything there: a link to another's file, a pipe that never ends, a terabyte."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import stat
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from clusterrun.runs.usage.formats import BLAME, ENDED, LIVE, SUMMARY, VERSION, Blame, Holding, Summary

MOST_BYTES = 256 * 1024  # room for the names of ten thousand nodes
_LATEST_TIME = 10**10  # a file's owner can give it a time that no calendar has

Content = TypeVar("Content")


class _Header(msgspec.Struct):
    version: int


_HEADER = msgspec.json.Decoder(_Header)
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    SUMMARY: msgspec.json.Decoder(Summary),
    LIVE: msgspec.json.Decoder(Holding),
    ENDED: msgspec.json.Decoder(Holding),
    BLAME: msgspec.json.Decoder(Blame),
}


@dataclass(frozen=True)
class Filed(Generic[Content]):
    user: str  # the file's owner
    written_at: float  # Unix time
    content: Content


@dataclass
class Contents:
    summaries: list[Filed[Summary]] = field(default_factory=list)
    live: list[Filed[Holding]] = field(default_factory=list)
    ended: list[Filed[Holding]] = field(default_factory=list)
    blames: list[Filed[Blame]] = field(default_factory=list)
    skipped: int = 0  # files that could not be trusted or read


def read_folder(usage_dir: Path, *, since: float = 0, kinds: Collection[str] = tuple(_DECODERS)) -> Contents:
    """The files of these kinds that were written from `since` (Unix time) on. Raises OSError for the folder itself."""
    contents = Contents()
    lists: dict[str, list[Filed[Any]]] = {
        SUMMARY: contents.summaries,
        LIVE: contents.live,
        ENDED: contents.ended,
        BLAME: contents.blames,
    }
    inodes = set()  # so that a hard link doesn't count twice
    for name in sorted(os.listdir(usage_dir)):  # noqa: PTH208 (a Path for each would take as long as the reading)
        kind = name[name.rfind(".") :]
        dated = _time_in(name)
        if kind not in kinds or (dated is not None and dated < since):
            continue
        try:
            status, content = _read(f"{usage_dir}/{name}", kind)
        except FileNotFoundError:
            continue  # its allocation has just ended
        except (OSError, ValueError, RecursionError, msgspec.DecodeError):
            contents.skipped += 1
            continue
        written_at = min(max(status.st_mtime, 0), _LATEST_TIME) if dated is None else dated
        if written_at >= since and status.st_ino not in inodes:
            inodes.add(status.st_ino)
            lists[kind].append(Filed(_user_name(status.st_uid), written_at, content))
    return contents


def time_at(usage_dir: Path) -> float:
    """The time by the clock that stamps the folder's files, which on NFS is the server's and not this machine's."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=usage_dir) as file:
        return os.fstat(file.fileno()).st_mtime
    return time.time()


def _time_in(name: str) -> int | None:
    digits, dash, _ = name.partition("-")
    return int(digits) if dash and digits.isdecimal() and len(digits) <= 10 else None


def _read(path: str, kind: str) -> tuple[os.stat_result, Any]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise ValueError("not a file that only its owner can write")
        if status.st_size > MOST_BYTES:
            raise ValueError("too large")
        data = os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)
    if _HEADER.decode(data).version != VERSION:
        raise ValueError("another version")
    return status, _DECODERS[kind].decode(data)


@functools.cache
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
