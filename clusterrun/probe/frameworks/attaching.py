"""Hooks into each framework once the program has imported it. This imports neither a framework nor torch."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from ..imports import after_import

ATTACH_VARIABLE = "CLUSTERRUN_ATTACH"
# On a Brain, a Trainer or a callback: the program has the added line. The same in every copy of the probe.
ASKED = "_clusterrun_asked"

# The module that holds a framework's training loop, and the package that attaches to it.
_FRAMEWORKS = {
    "speechbrain.core": "speechbrain",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "huggingface",
}


def is_automatic() -> bool:
    return os.environ.get(ATTACH_VARIABLE) == "auto"


def was_asked(owner: Any) -> bool:
    return bool(getattr(owner, ASKED, False))


def attach_when_imported() -> None:
    for module, package in _FRAMEWORKS.items():
        after_import(module, functools.partial(_install, module, package))


def _install(module: str, package: str) -> None:
    try:
        importlib.import_module(f"{__package__}.{package}.attachment").install(module)
    except Exception as error:
        say_stands_aside(module.partition(".")[0], f"{type(error).__name__}: {error}")


def say_stands_aside(framework: str, why: str) -> None:
    from ..notes import tell  # which opens the probe, so not before a framework is there

    tell(
        f"The integration with {framework} stands aside ({why}). Training goes on, and is watched as any program is, "
        "but a hang now costs the steps since the last checkpoint."
    )
