"""Seeds for each step, rank and sample. They are derived and never saved, so a resume needs no lost rank's state."""

from __future__ import annotations

import hashlib
import random
import sys

import torch


def derive(*parts: int | str) -> int:
    """A seed that depends on `parts` alone, in any process and any version of Python."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*parts))


def seed_host(seed: int) -> None:
    # Not torch.manual_seed, which visits every kind of device: this runs once a sample.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        numpy_random.seed(seed & 0xFFFFFFFF)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def prepare() -> None:
    """Make NumPy load its generator now. It does so at first use, which would be too late to seed it."""
    getattr(sys.modules.get("numpy"), "random", None)
