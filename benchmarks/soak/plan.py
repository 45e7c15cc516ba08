"""What one run of the soak is to do, and the command and variables that make a program do it."""

from __future__ import annotations

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.frameworks import toys

OWN_PROGRAMS = Path(__file__).with_name("programs")
QUICK_START = toys.PROGRAMS.parents[1] / "support" / "startup"  # most of the soak's time goes on imports
FRAMEWORKS = toys.FRAMEWORKS
STEPS_IN_AN_EPOCH = {"plain": 4, "loop": 4, **toys.STEPS_IN_AN_EPOCH}


@dataclass(frozen=True)
class Training:
    """All that decides the final weights."""

    program: str
    ranks: int
    epochs: int

    @property
    def name(self) -> str:
        return f"{self.program}-{self.ranks}x{self.epochs}"

    @property
    def command(self) -> list[str]:
        folder = toys.PROGRAMS if self.program in FRAMEWORKS else OWN_PROGRAMS
        return [sys.executable, str(folder / f"with_{self.program}.py")]

    def environment(self, *, staged: bool) -> dict[str, str]:
        options = {
            "epochs": self.epochs,
            "steps_in_an_epoch": STEPS_IN_AN_EPOCH[self.program],
            "first": "import staging" if staged else "",
        }
        return {"TOY": json.dumps(options), "PYTHONPATH": f"{toys.PROGRAMS}:{OWN_PROGRAMS}:{QUICK_START}"}


@dataclass(frozen=True)
class Incident:
    """A fault or an oddity. It comes when one of `ranks` first reaches `place`, at `step` or later."""

    kind: str
    ranks: tuple[int, ...]
    step: int
    place: str
    share: float = 0.0  # of a checkpoint that is written before a kill, or of a second that passes before a strike
    seconds: float = 0.0  # of a pause


@dataclass(frozen=True)
class Plan:
    name: str
    training: Training
    job: dict[str, Any]  # keys of the job file
    slurm: dict[str, Any] | None = None  # further resources; None for a local run
    faults: tuple[Incident, ...] = ()
    oddities: tuple[Incident, ...] = ()
