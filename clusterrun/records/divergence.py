"""What one rank has found out about weights that are not finite. `probe/divergence/watch.py` writes it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    occasion: str = ""  # what made it certain: "save", "removal", "training" or "exit"; empty for a suspicion
    step: int = 0  # the first after which a non-finite weight was seen
    finite_step: int | None = None  # the last after which all were seen finite
    counts_whole_run: bool = False  # otherwise the steps are this attempt's
    from_start: bool = False  # the weights were NaN before the optimizer's first step
    spoiled_tensors: int = 0
    tensors: int = 0
    samples: tuple[int, ...] = ()  # the first of this rank's in `step`, where Loop tells them
    sample_count: int = 0
    checkpoint: str = ""  # the last finite one that this rank wrote or loaded
    was_loaded: bool = False  # so it may be pretrained weights
