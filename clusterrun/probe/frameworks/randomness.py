"""The state of the generators that a program draws from: Python's, NumPy's, torch's, the GPU's and its loader's."""

from __future__ import annotations

import _random
import ctypes
import functools
import json
import random
import struct
import sys
import zlib
from typing import Any, NamedTuple, Sequence

import torch

from ..failures.oom import cuda_in_use

_MT19937 = "624Ii"  # the struct of NumPy's global generator: its key, and the position in that
_HEADER_BYTES = object.__basicsize__  # of any object: its type, and a count of references that keeps changing


class RandomState(NamedTuple):
    """None stands for a generator that is not in use, or is to be left as it is."""

    python: Any = None
    numpy: Any = None
    cpu: torch.Tensor | None = None
    gpu: torch.Tensor | None = None
    loaders: Sequence[Any] = ()  # the seed and the state of each generator that the program has given its loader

    @classmethod
    def now(cls, loaders: Sequence[torch.Generator] = ()) -> RandomState:
        numpy = sys.modules.get("numpy.random")
        gpu = torch.cuda.get_rng_state() if cuda_in_use() else None
        own = [(each.initial_seed(), each.get_state()) for each in loaders]
        return cls(_pythons_state(), numpy and _numpys_state(numpy), torch.get_rng_state(), gpu, own)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> RandomState:
        python = saved.get("python")
        numpy = saved.get("numpy")
        return cls(
            python and (python[0], tuple(python[1]), python[2]),
            numpy and bytes.fromhex(numpy),
            _from_hex(saved.get("cpu")),
            _from_hex(saved.get("gpu")),
            [(seed, _from_hex(state)) for seed, state in saved.get("loaders", ())],
        )

    def as_json(self) -> dict[str, Any]:
        numpy = self.numpy and self.numpy.hex()
        torchs = {"cpu": _to_hex(self.cpu), "gpu": _to_hex(self.gpu)}
        loaders = [(seed, _to_hex(state)) for seed, state in self.loaders]
        return {"python": self.python, "numpy": numpy, **torchs, "loaders": loaders}

    def restore(self, loaders: Sequence[torch.Generator] = ()) -> None:
        for generator, (seed, state) in zip(loaders, self.loaders):
            if generator.initial_seed() == seed:  # or it is another rank's
                generator.set_state(state)
        if self.python:
            random.setstate(self.python)
        if self.numpy and "numpy.random" in sys.modules:
            *key, position = struct.unpack(_MT19937, self.numpy)
            sys.modules["numpy.random"].set_state(("MT19937", key, position))
        if self.cpu is not None:
            torch.set_rng_state(self.cpu)
        if self.gpu is not None and cuda_in_use():
            torch.cuda.set_rng_state(self.gpu)


class RanksRandomness:
    """Carries a rank's random state through a checkpoint that one rank may have written alone.

    Another rank takes the writer's state of a generator only if the two began the fit with that generator alike. So no
    two ranks come to draw the same numbers, unless the program meant them to.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        first = RandomState.now().as_json()
        self._seeds = {name: zlib.crc32(repr(state).encode()) for name, state in first.items()}
        self._seeds["gpu"] = self._seeds["cpu"]  # torch seeds both at once, and the GPU may not be in use yet

    def dump(self, state: RandomState) -> str:
        return json.dumps({"rank": self._rank, "seeds": self._seeds, "state": state.as_json()})

    def load(self, dumped: str) -> RandomState:
        saved = json.loads(dumped)
        is_the_writer = saved["rank"] == self._rank
        taken = [name for name, seed in self._seeds.items() if is_the_writer or saved["seeds"][name] == seed]
        return RandomState.from_json({name: saved["state"][name] for name in taken})


def _pythons_state() -> Any:
    """`getstate` makes 625 objects, and most steps draw nothing here. The generator's memory shows if one has."""
    generator: Any = random._inst
    memory = ctypes.string_at(id(generator) + _HEADER_BYTES, _random.Random.__basicsize__ - _HEADER_BYTES)
    return _pythons_state_while(memory, generator.gauss_next)


@functools.lru_cache(maxsize=1)
def _pythons_state_while(*_unchanged: object) -> Any:
    return random.getstate()


def _numpys_state(numpy: Any) -> bytes | None:
    """Straight from memory, since `get_state` takes three times as long as the other generators' together."""
    generator = numpy.mtrand._rand._bit_generator
    if type(generator).__name__ != "MT19937":  # the program has put in another kind
        return None
    return ctypes.string_at(generator.ctypes.state_address, struct.calcsize(_MT19937))


def _to_hex(state: torch.Tensor | None) -> str | None:
    return None if state is None else bytes(state.tolist()).hex()


def _from_hex(text: str | None) -> torch.Tensor | None:
    return None if text is None else torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8, device="cpu")
