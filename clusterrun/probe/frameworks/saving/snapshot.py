"""A framework's state at the end of a step, taken cheaply enough to do after every one.

It only refers to parameters and optimizer moments. All that may change before the optimizer's next step is copied.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Callable, Iterable, NamedTuple, Sequence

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
        self._copied: list[tuple[Any, ...]] | None = None  # which tensors the copies were laid out for
        self._copies: list[torch.Tensor | None] = []
        self._sources: list[torch.Tensor] = []
        self._targets: list[torch.Tensor] = []
        self._large: list[list[Any]] = []  # a buffer, its copy, and its version then

    def buffers(self) -> list[Any]:
        return [buffers[name] if name in buffers else None for buffers, name in self._buffer_places]  # noqa: SIM401

    def spot_values(self) -> list[torch.Tensor]:
        """A few values. Torch counts no change made through `.data`, as when averaged weights are swapped in."""
        return [each.detach().as_strided((min(_SPOT_VALUES, each.numel()),), (1,)) for each in self._spots]

    def copy(self) -> tuple[list[Any], list[Any]]:
        """Copies of the buffers and of the spot values. They are good until the next call, which uses them again."""
        buffers = self.buffers()
        tensors = [each for each in (*buffers, *self._spots) if each is not None]
        present = [(id(each), each.data_ptr(), each.shape) for each in tensors if each.layout is torch.strided]
        if present != self._copied or len(present) < len(tensors):  # a sparse one can't be copied in place
            self._copied = present
            self._lay_out([*buffers, *self.spot_values()])
        elif self._sources:
            _copy_all(self._targets, self._sources)  # always: BatchNorm's kernels change theirs uncounted
        for large in self._large:
            if large[0]._version != large[2]:
                large[1].copy_(large[0].detach())
                large[2] = large[0]._version
        return self._copies[: len(buffers)], self._copies[len(buffers) :]

    def _lay_out(self, tensors: list[Any]) -> None:
        self._copies = [each if each is None else each.detach().clone() for each in tensors]
        pairs = [(each, copied) for each, copied in zip(tensors, self._copies) if _is_dense(each)]
        self._large = [[each, copied, each._version] for each, copied in pairs if _is_large(each)]
        self._sources = [each.detach() for each, _ in pairs if not _is_large(each)]
        self._targets = [copied for each, copied in pairs if copied is not None and not _is_large(each)]


def _is_dense(tensor: Any) -> bool:
    return tensor is not None and tensor.layout is torch.strided


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.numel() > _SMALL_VALUES and not tensor.is_inference()


def _copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


_copy_all = getattr(torch, "_foreach_copy_", _copy_each)  # since torch 2.1


class Snapshot:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._referred: list[torch.Tensor] = list(weights.parameters)
        self._versions = [each._version for each in self._referred]
        self._buffers, self._spot_values = weights.copy()
        self._groups = {
            id(optimizer): [self.frozen({**group, "params": None}) for group in optimizer.param_groups]
            for optimizer in weights.optimizers
        }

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
            if not _is_large(value):
                return value.detach().clone()
            self._referred.append(value)
            self._versions.append(value._version)
            return value
        if isinstance(value, dict):
            copied = value.copy() if kind is dict else copy.copy(value)
            for key, item in value.items():
                if type(item) not in _ATOMS:
                    copied[key] = self.frozen(item)
            return copied
        if kind in (list, tuple):
            # A list of numbers may be a whole run's history, too long to look through at each step.
            is_plain = len(value) > 100 and type(value[0]) in _ATOMS
            return kind(value if is_plain else [item if type(item) in _ATOMS else self.frozen(item) for item in value])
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


class Commit(NamedTuple):
    """The two are kept apart, since a cycle of references at each step would keep the garbage collector busy."""

    snapshot: Snapshot
    write: Callable[[Path], Path]  # puts the checkpoint into a folder, and returns its path

    def is_intact(self) -> bool:
        return self.snapshot.is_intact()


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
