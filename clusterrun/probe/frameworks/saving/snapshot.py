"""A framework's state at the end of a step, taken cheaply enough to do after every one.

It only refers to parameters and optimizer moments. All that may change before the optimizer's next step is copied.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import nn

_ATOMS = frozenset({bool, int, float, str, type(None)})
_SMALL_VALUES = 2**14  # a larger tensor is copied only once it is seen to change
_SPOT_CHECKS = 3
_SPOT_VALUES = 4


class Weights:
    """The parameters, buffers and optimizers that a checkpoint holds. Walking a model is slow, so it is done seldom."""

    def __init__(self, modules: Iterable[nn.Module], optimizers: Sequence[Any]) -> None:
        layers = {id(layer): layer for module in modules for layer in module.modules()}.values()
        parameters = {id(each): each for layer in layers for each in layer._parameters.values() if each is not None}
        self.parameters = [each for each in parameters.values() if not nn.parameter.is_lazy(each)]
        self.optimizers = optimizers
        self._buffer_places = [
            (layer._buffers, name)
            for layer in layers
            for name, _ in layer._buffers.items()  # a TorchScript module's is no dict
            if name not in getattr(layer, "_non_persistent_buffers_set", ())
        ]
        trained = [each for each in self.parameters if each.requires_grad and each.numel() and not each.is_sparse]
        self._spots = trained[:: -max(1, len(trained) // _SPOT_CHECKS)][:_SPOT_CHECKS]
        self._large_copies: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def buffers(self) -> list[torch.Tensor | None]:
        return [buffers[name] if name in buffers else None for buffers, name in self._buffer_places]  # noqa: SIM401

    def spot_values(self) -> list[torch.Tensor]:
        """A few values. Torch counts no change made through `.data`, as when averaged weights are swapped in."""
        return [each.detach().as_strided((min(_SPOT_VALUES, each.numel()),), (1,)) for each in self._spots]

    def copy_of(self, place: int, buffer: torch.Tensor) -> torch.Tensor:
        if buffer.numel() <= _SMALL_VALUES or buffer.is_inference():
            return buffer.detach().clone()  # BatchNorm's kernels change theirs uncounted
        then, version, copied = self._large_copies.get(place, (None, 0, buffer))
        if then is not buffer or version != buffer._version:
            copied = buffer.detach().clone()
            self._large_copies[place] = (buffer, buffer._version, copied)
        return copied


class Snapshot:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._referred: list[torch.Tensor] = list(weights.parameters)
        self._versions = [each._version for each in self._referred]
        self._spot_values = [each.clone() for each in weights.spot_values()]
        buffers = weights.buffers()
        self._buffers = [each if each is None else weights.copy_of(place, each) for place, each in enumerate(buffers)]
        self._groups = {
            id(optimizer): [self.frozen({**group, "params": None}) for group in optimizer.param_groups]
            for optimizer in weights.optimizers
        }
        # Set by the framework's attachment. It puts the checkpoint into a folder, and returns its path.
        self.write: Callable[[Path], Path]

    def is_intact(self) -> bool:
        if self._versions != [each._version for each in self._referred]:
            return False
        pairs = zip(self._spot_values, self._weights.spot_values())
        return all(repr(then.tolist()) == repr(now.tolist()) for then, now in pairs)  # as text, for NaN's sake

    def frozen(self, value: Any) -> Any:
        """A copy of the containers and small tensors in `value`. A large tensor is only watched for changes."""
        kind = type(value)
        if kind in _ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            if isinstance(value, nn.Parameter):
                return value
            if value.numel() <= _SMALL_VALUES or value.is_inference():
                return value.detach().clone()
            self._referred.append(value)
            self._versions.append(value._version)
            return value
        if isinstance(value, dict):
            copied = copy.copy(value)
            for key, item in value.items():
                if type(item) not in _ATOMS:
                    copied[key] = self.frozen(item)
            return copied
        if kind in (list, tuple):
            # A list of numbers may be a whole run's history, too long to look through at each step.
            is_plain = len(value) > 100 and type(value[0]) in _ATOMS
            return kind(value if is_plain else [self.frozen(item) for item in value])
        return value

    def frozen_object(self, original: Any) -> Any:
        """An object of the same class, with frozen attributes. A module shares its layers with the original."""
        twin = object.__new__(type(original))
        layers = vars(_EMPTY_MODULE) if isinstance(original, nn.Module) else ()
        vars(twin).update(
            {name: item if name in layers else self.frozen(item) for name, item in vars(original).items()}
        )
        return twin

    def as_committed(self, state: Any) -> Any:
        """A module's `state_dict`, taken just now, with the buffers of the committed step put back into it."""
        now = self._weights.buffers()
        then = {_address(live): old for live, old in zip(now, self._buffers) if live is not None and old is not None}
        committed = copy.copy(state)
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and _address(value):
                committed[key] = then.get(_address(value), value)
        return committed

    def optimizer_as_committed(self, optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Likewise for an optimizer, whose learning rates may have moved on."""
        then = self._groups[id(optimizer)]
        if len(then) != len(state["param_groups"]):
            raise RuntimeError("the program has added parameters to its optimizer since the last step")
        groups = [{**now, **old, "params": now["params"]} for now, old in zip(state["param_groups"], then)]
        return {**state, "param_groups": groups}


_EMPTY_MODULE = nn.Module()


def _address(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel()
    return (tensor.device, tensor.data_ptr(), tensor.shape) if is_plain else None


def is_sharded(model: nn.Module, optimizers: Iterable[Any]) -> bool:
    """Whether no one rank holds all the weights and the optimizer's state."""
    if any("FullySharded" in type(layer).__name__ or "DeepSpeed" in type(layer).__name__ for layer in model.modules()):
        return True
    if any(type(each).__name__ == "DTensor" or hasattr(each, "ds_id") for each in model.parameters()):
        return True
    return any(hasattr(getattr(each, "optimizer", each), "consolidate_state_dict") for each in optimizers)
