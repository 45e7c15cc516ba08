"""SpeechBrain. In a run the integration attaches by itself; these are the two ways to ask for it by name.

Call `attach(brain)` before `fit`, or start the recipe with

    python -m clusterrun.training.speechbrain train.py hparams.yaml
"""

from __future__ import annotations

import functools
import runpy
import sys
from pathlib import Path
from typing import Any

from speechbrain import Brain

from clusterrun.probe import program
from clusterrun.probe.frameworks.speechbrain import attachment


def attach(brain: Brain) -> None:
    """Attach to `brain` even under `attach: none`, and give it the job's accumulation. Outside a run, do nothing."""
    if program.supervised():
        attachment.attach(brain)


def _run_recipe() -> None:
    if len(sys.argv) < 2:
        sys.exit("usage: python -m clusterrun.training.speechbrain RECIPE.py HPARAMS.yaml [options]")
    initialise = Brain.__init__

    @functools.wraps(initialise)
    def initialise_and_attach(brain: Brain, *args: Any, **kwargs: Any) -> None:
        initialise(brain, *args, **kwargs)
        attach(brain)

    Brain.__init__ = initialise_and_attach
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_recipe()
