"""Reads Python's tracebacks, and shortens them without losing the program's own frames."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from clusterrun.probe.stacks.frames import Frame, is_ours, programs_frames

OWN_MARK = "> "
_FRAME = re.compile(r'^ +File "(.*)", line (\d+), in (.*)$')
_LEFT_OUT = re.compile(r"^  \[(\d+) frames? in libraries\]$")
_POINTER = re.compile(r"^[ ~^]+$")
_HEADER = "Traceback (most recent call last)"


def frames_of(traceback: str) -> list[Frame]:
    """Those of the first exception, innermost first."""
    first = _HEADER.join(traceback.split(_HEADER)[:2])
    return [frame for frame, _ in _pieces(first.splitlines()) if frame][::-1]


def shorten(traceback: str, most_lines: int, *, mark: bool = False) -> str:
    """Leaves out our frames. If it is still too long, libraries' frames go next, but for those that raised."""
    pieces = [(frame, lines) for frame, lines in _pieces(traceback.splitlines()) if not (frame and is_ours(frame[0]))]
    own = set(programs_frames([frame for frame, _ in pieces if frame]))
    is_long = sum(len(lines) for _, lines in pieces) > most_lines
    kept: list[str] = []
    for place, (frame, lines) in enumerate(pieces):
        raised = place + 1 == len(pieces) or (pieces[place + 1][0] is None and not _count_in(pieces[place + 1][1][0]))
        if frame in own:
            kept += [OWN_MARK + lines[0].lstrip() if mark else lines[0], *lines[1:]]
        elif left_out := (frame and is_long and not raised) or _count_in(lines[0]):
            count = int(left_out) + (_count_in(kept.pop()) if kept and _count_in(kept[-1]) else 0)
            kept.append(f"  [{count} frame{'s' * (count > 1)} in libraries]")
        else:
            kept += lines
    if len(kept) > 2 * most_lines:  # as after a recursion
        kept = [*kept[: most_lines // 2], "  [...]", *kept[-most_lines:]]
    return "\n".join(kept)


def _count_in(line: str) -> int:
    left_out = _LEFT_OUT.match(line)
    return int(left_out[1]) if left_out else 0


def _pieces(lines: Sequence[str]) -> Iterator[tuple[Frame | None, list[str]]]:
    """Each frame with its lines of source, and each other line by itself."""
    place = 0
    while place < len(lines):
        found = _FRAME.match(lines[place])
        end = place + 1
        while found and end < len(lines) and lines[end].startswith("    "):
            end += 1
        frame = (found[1], int(found[2]), found[3]) if found else None
        yield frame, [line for line in lines[place:end] if not (found and _POINTER.match(line))]
        place = end
