"""Whose code a frame is in. Pure: the probe, the rules and the views all use it."""

from __future__ import annotations

import re
from typing import Sequence, Tuple

Frame = Tuple[str, int, str]  # file, line, function

# The worker copies the probe to a folder of its own, whose name begins with "clusterrun-".
_OURS = re.compile(r"/clusterrun(-[^/]*)?/(.*/)?probe/|/clusterrun/training/")
_PYTHONS = re.compile(r"^<frozen |/lib(64)?/python[\d.]+/(?!site-packages|dist-packages)")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_TORCHS = re.compile(r"/torch/")
_WRITTEN = re.compile(r"^(.*):(\d+) in (.*)$", re.MULTILINE)
_MOST_WRITTEN = 40


def is_ours(file: str) -> bool:
    return bool(_OURS.search(file))


def programs_frames(stack: Sequence[Frame]) -> list[Frame]:
    """The frames of the user's own code. For a program that is itself installed, those outside torch and Python."""
    outside = [frame for frame in stack if not any(kind.search(frame[0]) for kind in (_OURS, _PYTHONS, _TORCHS))]
    return [frame for frame in outside if not _INSTALLED.search(frame[0])] or outside


def format_frame(frame: Frame) -> str:
    file, line, function = frame
    return f"{file}:{line} in {function}"


def programs_line(stack: Sequence[Frame]) -> str:
    """The innermost of the program's own frames, short enough for a sentence. Empty if there is none."""
    for file, line, function in programs_frames(stack):
        return format_frame((file.rpartition("/")[2], line, function))
    return ""


def format_stack(stack: Sequence[Frame]) -> str:
    """One frame a line, innermost first, without ours. Of a deep stack, the program's own frames are kept first."""
    theirs = [frame for frame in stack if not is_ours(frame[0])]
    own = programs_frames(theirs)
    places = sorted(range(len(theirs)), key=lambda place: place > 0 and theirs[place] not in own)
    return "\n".join(format_frame(theirs[place]) for place in sorted(places[:_MOST_WRITTEN]))


def parse_stack(text: str) -> list[Frame]:
    return [(file, int(line), function) for file, line, function in _WRITTEN.findall(text)]
