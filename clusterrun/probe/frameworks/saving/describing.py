"""Reads a fit's identity off the program's objects. It loads no sample and draws no random number."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import zlib
from typing import Any, Iterator, Mapping

import torch
from torch.utils.data import DataLoader, Dataset

from ...restarts.first_step import first_values
from ..ranks import Ranks
from .identity import Identity

_SAMPLED_TENSORS = 16
_SAMPLED_INDICES = 256
_CHANGED_BY_A_RESTART = re.compile(r"batch|accum|worker|bucket|duration|time|attempt|port|job", re.IGNORECASE)


def describe(owner: Any, model: torch.nn.Module, folder: Any, settings: list[Any], ranks: Ranks) -> Identity:
    """`owner` is the object whose class says what is trained. `settings` are data sets, loaders and hyperparameters."""
    parameters = list(model.parameters())
    shapes = [(_shape(parameter), parameter.requires_grad) for parameter in parameters]
    # Ranks that train each on their own have each their own fits.
    task = os.environ.get("RANK", "0") if ranks.size == 1 else "0"
    script = os.path.basename(sys.argv[0])
    weights = []
    for parameter in parameters[:: max(1, len(parameters) // _SAMPLED_TENSORS)]:
        with contextlib.suppress(Exception):  # such as a lazy or a sharded one
            weights.append(first_values(parameter))
    marks = [mark for each in settings for mark in _marks(each)]
    fractions = [mark for each in settings for mark in _marks(each, depth=1) if isinstance(mark, float)]
    return Identity(
        kind=f"{script} {type(owner).__name__} {task} {_checksum(shapes)}",
        folder=os.path.abspath(str(folder)),
        weights=_checksum(weights),
        setup=_checksum([_chosen_seed(), *marks]),
        tuning=_checksum(fractions),
    )


def _chosen_seed() -> int | None:
    """None where the program set none: torch then draws one of 64 bits."""
    return torch.initial_seed() if torch.initial_seed() < 2**32 else None


def _shape(parameter: Any) -> tuple[int, ...]:
    """Empty where it depends on the number of ranks, or is not yet known."""
    return tuple(parameter.shape) if type(parameter) is torch.nn.Parameter else ()


def _marks(value: Any, depth: int = 2) -> Iterator[Any]:
    if isinstance(value, DataLoader):
        value = value.dataset
    if isinstance(value, (int, float)):
        yield value
    elif isinstance(value, Dataset) or hasattr(value, "column_names"):
        with contextlib.suppress(Exception):
            yield len(value)
        for name in "indices", "data_ids":  # of torch's Subset, and of SpeechBrain's data sets
            with contextlib.suppress(Exception):
                chosen = vars(value)[name]
                yield [str(each) for each in chosen[:: max(1, len(chosen) // _SAMPLED_INDICES)]]
    elif depth:
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for name in sorted(items, key=str):
            if not str(name).startswith("_") and not _CHANGED_BY_A_RESTART.search(str(name)):
                yield from _marks(items[name], depth - 1)


def _checksum(values: Any) -> str:
    return f"{zlib.crc32(repr(values).encode(errors='replace')):08x}"
