"""The entries of a JSON or JSON Lines file, each with its place in the file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .lines import read_lines
from .utterance import EntryPlace, Place


def json_lines(path: Path) -> Iterator[tuple[Place, Any]]:
    """The value on each line that is not blank. One line is in memory at a time."""
    file = str(path)
    for number, line in enumerate(read_lines(path), 1):
        if not line.isspace():
            place = Place(file, number)
            try:
                yield place, json.loads(line)
            except json.JSONDecodeError as error:
                raise place.error(f"this is not JSON: {error.msg} (column {error.pos + 1}).") from None


def json_members(path: Path) -> Iterator[tuple[Place, str, Any]]:
    """The keys and values of the file's one object, or the values of its one array, with empty keys.

    A repeated key comes twice, so that the caller can refuse it: a dict would silently lose an utterance.
    """
    file = str(path)
    members: list[tuple[str, Any]] = []

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal members
        members = pairs  # the outermost object is the last to be made
        return dict(pairs)

    try:
        document = json.loads("".join(read_lines(path)), object_pairs_hook=make_object)
    except json.JSONDecodeError as error:
        remedy = " Name a file of JSON lines *.jsonl." if error.msg == "Extra data" else ""
        raise Place(file, error.lineno).error(f"this is not JSON: {error.msg}.{remedy}") from None
    if isinstance(document, list):
        members = [("", value) for value in document]
    elif not isinstance(document, dict):
        raise Place(file, 1).error("this is neither a JSON object nor an array.")
    for number, (key, value) in enumerate(members, 1):
        yield EntryPlace(file, number), key, value
