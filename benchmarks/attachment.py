"""A step of M5 on two ranks in each framework, with its integration attached and without."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.frameworks import FRAMEWORKS, STEADY_HEAP
from benchmarks.results import Figure
from benchmarks.workspace import complete, program, submit


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    for (framework, name), clips in itertools.product(FRAMEWORKS.items(), (16, 64)):
        found = []
        for number in range(repeats):
            place = folder / f"{framework}-{clips}-{number}"
            complete(submit(place, program("attached_or_not", framework, clips), env=STEADY_HEAP))
            found.append(json.loads((place / "milliseconds.json").read_text()))
        step = f"a step takes {statistics.median(repeat['none'] for repeat in found):.0f} ms"
        ratios = [repeat["ratio"] for repeat in found]
        yield Figure(f"Attached / not, {name}", f"{clips} clips", ratios, "x", at_most=1.02, note=step)
