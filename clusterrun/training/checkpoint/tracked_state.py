"""The objects that a checkpoint holds, and a cheap snapshot of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from clusterrun.training.checkpoint import sharded
from clusterrun.training.checkpoint.safe_copy import safe_copy


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Snapshot:
    """The tracked state at the end of a step. It is good until an optimizer next steps.

    It only refers to parameters and optimizer moments. All that may change sooner is copied: buffers, learning rates,
    schedulers and scalers.
    """

    states: dict[str, Any]
    optimizers: dict[str, Optimizer]
    versions: list[tuple[torch.Tensor, int]]

    def contents(self) -> dict[str, Any]:
        states = dict(self.states)
        for name, optimizer in self.optimizers.items():
            state = optimizer.state_dict()
            groups = [{**live, **then} for live, then in zip(state["param_groups"], states[name], strict=True)]
            states[name] = {**state, "param_groups": groups}
        return {name: safe_copy(state, name, torch.Tensor.detach) for name, state in states.items()}

    def is_intact(self) -> bool:
        """Whether the parameters are unchanged. A program may write to them in place, as in loading other weights."""
        return all(parameter._version == version for parameter, version in self.versions)


class TrackedState:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.sharded_names: list[str] = []

    def add(self, name: str, item: Stateful) -> None:
        if not all(callable(getattr(item, method, None)) for method in ("state_dict", "load_state_dict")):
            raise TypeError(f"Can't track {name}: a {type(item).__name__} lacks state_dict or load_state_dict.")
        if name in self.objects:
            raise ValueError(f"{name!r} is already tracked. Give each object a name of its own.")
        self.objects[name] = item = unwrapped(item)
        if isinstance(item, nn.Module):
            self.modules.append(item)
        elif isinstance(item, Optimizer):
            self.optimizers.append(item)
        if sharded.is_sharded(item):
            self.sharded_names.append(name)

    def restore(self, name: str, state: Any) -> None:
        item = self.objects[name]
        if not sharded.restore(item, state, self.modules):
            item.load_state_dict(state)

    def snapshot(self) -> Snapshot:
        """Take a snapshot. Where state is sharded, all ranks must call this, and only rank 0's result is whole."""
        versions: list[tuple[torch.Tensor, int]] = []

        def refer_or_copy(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, nn.Parameter):
                versions.append((tensor, tensor._version))
                return tensor
            return tensor.detach().clone() if tensor.requires_grad else tensor.clone()

        states = {}
        optimizers = {}
        for name, item in self.objects.items():
            state = sharded.gather(item, self.modules) if self.sharded_names else None
            if state is not None:
                states[name] = state
                continue
            if isinstance(item, nn.Module):
                state = item.state_dict(keep_vars=True)
            elif isinstance(item, Optimizer):
                optimizers[name] = item
                state = [{key: group[key] for key in group if key != "params"} for group in item.param_groups]
            else:
                state = item.state_dict()
            states[name] = safe_copy(state, name, refer_or_copy)
        return Snapshot(states, optimizers, versions)

    def parameters(self) -> list[torch.Tensor]:
        in_modules = [parameter for module in self.modules for parameter in module.parameters()]
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [*in_modules, *(parameter for group in groups for parameter in group["params"])]

    def uses_batch_statistics(self) -> bool:
        layers = (layer for module in self.modules for layer in module.modules())
        return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers)


def unwrapped(item: Any) -> Any:
    """`item` without DDP's and torch.compile's wrappers, so that the saved keys are those of the user's own class."""
    while isinstance(item, nn.Module):
        inner = item.module if isinstance(item, DistributedDataParallel) else item._modules.get("_orig_mod")
        if inner is None:
            break
        item = inner
    return item
