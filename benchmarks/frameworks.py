"""A step of M5 on two ranks in each framework, with its integration attached and without."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Figure
from benchmarks.workspace import complete, program, submit

FRAMEWORKS = {"speechbrain": "SpeechBrain", "lightning": "Lightning", "trainer": "the Trainer"}


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    for framework, name in FRAMEWORKS.items():
        found = []
        for number in range(repeats):
            place = folder / f"{framework}-{number}"
            complete(submit(place, program("attached_or_not", framework), env={"HF_HUB_OFFLINE": 1}))
            found.append(json.loads((place / "milliseconds.json").read_text()))
        what = f"A step of M5 in {name}"
        yield Figure(what, "attach: none", [repeat["none"] for repeat in found], "ms")
        yield Figure(what, "attach: auto / none", [repeat["ratio"] for repeat in found], "x", at_most=1.02)
