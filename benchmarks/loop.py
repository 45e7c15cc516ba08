"""A step of M5 on two ranks, with Loop and with a hand-written DDP loop."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Figure
from benchmarks.workspace import complete, program, submit

WHAT = "A step of M5"


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    found = []
    for number in range(3 * repeats):  # each in new processes, whose heaps may favour either loop by a percent or two
        complete(submit(folder / str(number), program("two_loops")))
        found.append(json.loads((folder / str(number) / "milliseconds.json").read_text()))
    for name in found[0]:
        yield Figure(WHAT, name, [repeat[name] for repeat in found], "ms")
    ratios = [repeat["Loop"] / repeat["hand-written DDP"] for repeat in found]
    yield Figure(WHAT, "Loop / hand-written", ratios, "x", at_most=1.02)
