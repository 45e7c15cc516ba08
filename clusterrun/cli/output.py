"""Text on its way to a terminal."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "cyan": 36, "bold": 1, "dim": 2}
STATE_COLOURS = {
    "pending": "yellow",
    "running": "cyan",
    "completed": "green",
    "failed": "red",
    "cancelled": "dim",
    "unknown": "yellow",
}
GAP = "  "


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def width() -> int:
    return shutil.get_terminal_size().columns


def print_file(text: str) -> None:
    """Prints a script or a YAML file as UTF-8, whatever the locale, so that `> FILE` saves it whole."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()


def plain(text: str) -> str:
    """The text without escape codes and control characters, so that a program's output can't steer the terminal."""
    return _CONTROL.sub("", text)


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def paint(text: str, colour: str | None) -> str:
    if not colour or os.environ.get("NO_COLOR") or not is_terminal():
        return text
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"


def wrap(text: str, first: str = "", rest: str | None = None) -> str:
    """The text, wrapped to the terminal's width.

    The first line begins with `first`. The others begin with `rest`, or else are indented as far as the first.
    """
    rest = " " * len(first) if rest is None else rest
    lines: list[str] = []
    for paragraph in plain(text).splitlines() or [""]:
        lines += textwrap.wrap(
            paragraph,
            min(width(), 110),
            initial_indent=rest if lines else first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def cut(text: str, room: int) -> str:
    """The text, shortened with `...` where it would take more than `room` columns of a terminal."""
    if cell_len(text) <= room:
        return text
    return f"{set_cell_size(text, max(0, room - 3))}..."


def padded(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """The rows, with each cell as wide as its column. A Chinese character takes two places, and an accent none."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [[cell + " " * (room - cell_len(cell)) for cell, room in zip(row, widths, strict=True)] for row in rows]


def columns(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """The lines of a table. The first row is the heading."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    heading, *lines = [indent + GAP.join(row).rstrip() for row in padded(cells)]
    return [paint(heading, "bold"), *lines]


def clock(moment: float) -> str:
    return time.strftime("%T", time.localtime(moment))


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
