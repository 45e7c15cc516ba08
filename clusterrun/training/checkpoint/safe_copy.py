"""Copy state into the plain values that `torch.load(weights_only=True)` reads back."""

from __future__ import annotations

import copy
import io
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from clusterrun.training.checkpoint.sharded import is_shard

_ATOMS = frozenset({bool, int, float, str, type(None)})
_loadable: set[type] = set()


def safe_copy(value: Any, name: str, tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of `value`, with `tensor(t)` in place of each tensor `t`.

    What could not be loaded again is refused now, and not at the resume. `name` is for that error.
    """
    kind = type(value)
    if kind in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        if kind not in (torch.Tensor, torch.nn.Parameter):
            _check_loadable(value.detach(), name)
        return tensor(value)
    if isinstance(value, dict):
        copied: dict[Any, Any] = {}
        if kind in (OrderedDict, Counter):
            vars(copied := kind()).update(vars(value))  # a module's has attributes
        for key, item in value.items():
            plain_key = key if type(key) in _ATOMS else safe_copy(key, name, tensor)
            copied[plain_key] = item if type(item) in _ATOMS else safe_copy(item, name, tensor)
        return copied
    if kind in (list, tuple):
        return kind([item if type(item) in _ATOMS else safe_copy(item, name, tensor) for item in value])
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():  # such as a learning rate from numpy.cos
        return value.item()
    _check_loadable(value, name)
    if kind is set:
        return {safe_copy(item, name, tensor) for item in value}
    return copy.deepcopy(value)


def _check_loadable(value: Any, name: str) -> None:
    if type(value) in _loadable:
        return
    if is_shard(value):
        raise TypeError(
            f"The state of {name!r} holds a DTensor, of which a rank has only a part. Track the sharded module that it "
            "belongs to, or have state_dict() return its full_tensor()."
        )
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True)
    except Exception as error:
        raise TypeError(
            f"The state of {name!r} holds a {type(value).__module__}.{type(value).__qualname__}, which "
            "torch.load(weights_only=True) refuses. Have its state_dict() return tensors, numbers, strings, lists and "
            "dicts, or allow the type with torch.serialization.add_safe_globals."
        ) from error
    _loadable.add(type(value))
