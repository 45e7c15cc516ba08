"""The processor time that the probe adds to a step of an unmodified program: its hooks, and its sampling thread."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Figure
from benchmarks.workspace import complete, program, submit

DEPTHS = (2, 50, 200)
FIGURES = {
    "step_us": ("The probe, each step", "us", 50),
    "hooks_us": ("Its hooks alone", "us", None),
    "calls": ("Its calls in a step", "", None),
    "sampler_percent": ("Its sampling thread", "% of a core", None),
}


def measure(folder: Path, repeats: int) -> Iterator[Figure]:
    # NumPy's idle threads would pass for the sampler.
    complete(submit(folder, program("probed", 3 * repeats, *DEPTHS), ranks=1, env={"OPENBLAS_NUM_THREADS": 1}))
    found = json.loads((folder / "probe.json").read_text())
    for wait, percents in found["paced_percent"].items():
        yield Figure("The probe, in a step of 10 ms", wait, percents, "%", 1)
    for name, (what, unit, target) in FIGURES.items():
        for layers, each in found["by_depth"].items():
            yield Figure(what, f"{layers} layers", [one[name] for one in each], unit, target)
