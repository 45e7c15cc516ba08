"""The weights that a program ends with when it runs without clusterrun, and nothing happens to it."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.soak.plan import Training
from tests.frameworks.toys import Toy


def undisturbed_weights(parent: Path, training: Training) -> list[float]:
    folder = parent / f"undisturbed-{training.name}"
    folder.mkdir()
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={training.ranks}"]
    command = [sys.executable, *torchrun, *training.command[1:]] if training.ranks > 1 else training.command
    with (folder / "log").open("wb") as log:
        env = os.environ | training.environment(staged=False)
        subprocess.run(command, cwd=folder, env=env, stdout=log, stderr=log, check=True)
    return final_weights(folder)


def final_weights(folder: Path) -> list[float]:
    return Toy(folder).result()["weights"]
