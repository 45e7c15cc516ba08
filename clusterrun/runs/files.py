"""Versioned JSON that is whole at every instant."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from clusterrun.errors import BadInput

VERSION = 1

Record = TypeVar("Record")


def write_json(path: Path, fields: Mapping[str, Any], *, durable: bool = False) -> None:
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    with open(aside, "w", encoding="ascii", opener=private) as file:
        file.write(_encode(fields))
        if durable:
            file.flush()
            os.fsync(file.fileno())
    aside.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    """Opens the file afresh, which is what makes NFS look for a newer one."""
    return _checked(path, json.loads(path.read_bytes()))


def append_line(path: Path, fields: Mapping[str, Any], *, durable: bool = False) -> None:
    with open(path, "a+b", opener=private) as file:
        size = file.seek(0, os.SEEK_END)
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        start = b"\n" if torn else b""  # a line that a kill cut short must not swallow this one
        file.write(start + _encode(fields).encode() + b"\n")
        if durable:
            file.flush()
            os.fsync(file.fileno())


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Every whole record. One that a kill cut short never happened."""
    for line in path.read_bytes().splitlines():
        try:
            fields = json.loads(line.decode())
        except ValueError:
            continue
        if isinstance(fields, dict):
            yield _checked(path, fields)


def build(kind: type[Record], fields: Mapping[str, Any]) -> Record:
    """A dataclass from its JSON, less any field that a later release added."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: tuple(v) if type(v) is list else v for name, v in fields.items() if name in known})


def _encode(fields: Mapping[str, Any]) -> str:
    return json.dumps({"version": VERSION, **fields}, separators=(",", ":"))


def _checked(path: Path, fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    if fields.get("version", VERSION) > VERSION:
        raise BadInput(f"{path} has format version {fields['version']}, from a newer clusterrun. Upgrade to read it.")
    return fields


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
