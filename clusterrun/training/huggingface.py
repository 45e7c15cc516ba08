"""The Hugging Face Trainer. In a run the integration attaches by itself; `attach(trainer)` asks for it by name."""

from __future__ import annotations

from transformers import Trainer

from clusterrun.probe import program
from clusterrun.probe.frameworks.huggingface import attachment


def attach(trainer: Trainer) -> None:
    """Attach to `trainer` even under `attach: none`, and give it the job's accumulation. Outside a run, do nothing."""
    if program.supervised():
        attachment.attach(trainer)
