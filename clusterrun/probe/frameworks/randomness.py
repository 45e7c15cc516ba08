"""The state of the generators that a program draws from: Python's, NumPy's, torch's and the GPU's.

A checkpoint that one rank writes alone has only that rank's. Ranks that were seeded alike take it too, and the others
keep their own, so that no two ranks draw the same numbers unless the program meant them to.
"""

from __future__ import annotations

import random
import sys
from typing import Any, NamedTuple

import torch

from ..oom import cuda_in_use


class RandomState(NamedTuple):
    seed: int
    python: Any
    numpy: Any
    cpu: torch.Tensor
    gpu: torch.Tensor | None

    @classmethod
    def now(cls) -> RandomState:
        numpy = sys.modules.get("numpy.random")
        gpu = torch.cuda.get_rng_state() if cuda_in_use() else None
        return cls(torch.initial_seed(), random.getstate(), numpy and numpy.get_state(), torch.get_rng_state(), gpu)

    @classmethod
    def for_rank(cls, saved: dict[str, Any] | None, rank: int) -> RandomState | None:
        """From what `as_json` returned. None where that state is not for this rank."""
        if not saved or (saved["rank"] != rank and saved["seed"] != torch.initial_seed()):
            return None
        version, words, gauss = saved["python"]
        numpy = saved["numpy"] and tuple(saved["numpy"])
        gpu = saved["gpu"] and _from_hex(saved["gpu"])
        return cls(saved["seed"], (version, tuple(words), gauss), numpy, _from_hex(saved["cpu"]), gpu)

    def as_json(self, rank: int) -> dict[str, Any]:
        # A program may have given NumPy another kind of generator, whose state is no tuple.
        numpy = [self.numpy[0], self.numpy[1].tolist(), *self.numpy[2:]] if isinstance(self.numpy, tuple) else None
        return {
            "rank": rank,
            "seed": self.seed,
            "python": self.python,
            "numpy": numpy,
            "cpu": _to_hex(self.cpu),
            "gpu": None if self.gpu is None else _to_hex(self.gpu),
        }

    def restore(self) -> None:
        random.setstate(self.python)
        if self.numpy and "numpy.random" in sys.modules:
            sys.modules["numpy.random"].set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.gpu is not None and cuda_in_use():
            torch.cuda.set_rng_state(self.gpu)


def _to_hex(state: torch.Tensor) -> str:
    return bytes(state.tolist()).hex()


def _from_hex(text: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")
