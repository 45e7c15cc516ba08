"""State of which each rank holds a part: FSDP and ZeRO. Checkpoints hold it whole, as for any other model."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from clusterrun.probe.peers.collectives import on_any_rank


def is_sharded(item: object) -> bool:
    if isinstance(item, nn.Module):
        wrapped = any(_is_a(layer, "FullyShardedDataParallel", "FSDPModule") for layer in item.modules())
        return wrapped or any(map(is_shard, item.parameters()))
    return _is_zero(item)


def is_shard(tensor: object) -> bool:
    return _is_a(tensor, "DTensor")


def gather(item: object, modules: list[nn.Module]) -> Any:
    """The whole state on rank 0, or None if `item` is not sharded. All ranks must call this together."""
    if _is_zero(item):
        zero: Any = item
        zero.consolidate_state_dict(to=0)
        return zero.state_dict() if dist.get_rank() == 0 else {}
    model = sharded_model_of(item, modules)
    # Given an optimizer without state, such as plain SGD, torch would step it to make some.
    if model is None or (isinstance(item, Optimizer) and not on_any_rank(bool(item.state))):
        return None
    from torch.distributed.checkpoint import state_dict as whole  # slow to import, and seldom needed

    # Offloading from the CPU copies nothing, so the older wrapper would overwrite Adam's first moment with its second.
    on_cpu = any(str(getattr(layer, "compute_device", "")) == "cpu" for layer in model.modules())
    options = whole.StateDictOptions(full_state_dict=True, cpu_offload=not on_cpu)
    if isinstance(item, Optimizer):
        return whole.get_optimizer_state_dict(model, item, options=options)
    return whole.get_model_state_dict(model, options=options)


def restore(item: object, state: Any, modules: list[nn.Module]) -> bool:
    """Give a sharded `item` its part of `state`. Returns False for one that can load the whole state by itself."""
    model = sharded_model_of(item, modules)
    if model is None or (isinstance(item, Optimizer) and not state["state"]):
        return False
    from torch.distributed.checkpoint import state_dict as whole

    if not isinstance(item, Optimizer):
        whole.set_model_state_dict(model, state, options=whole.StateDictOptions(full_state_dict=True))
        return True
    # A parameter that has had no gradient has no state. Torch makes one up for it, as if it had been stepped once.
    stateless = [
        parameter
        for group, saved in zip(item.param_groups, state["param_groups"], strict=True)
        for parameter, name in zip(group["params"], saved["params"], strict=False)
        if is_shard(parameter) and name not in state["state"]
    ]
    options = whole.StateDictOptions(full_state_dict=True, strict=not stateless)
    whole.set_optimizer_state_dict(model, item, optim_state_dict=state, options=options)
    for parameter in stateless:
        item.state.pop(parameter, None)
    return True


def sharded_model_of(item: object, modules: list[nn.Module]) -> nn.Module | None:
    """The sharded module that `item` is, or whose parameters it optimizes. None if there is none."""
    if isinstance(item, nn.Module):
        return _resharded(item) if is_sharded(item) else None
    if isinstance(item, Optimizer):
        stepped = {id(parameter) for group in item.param_groups for parameter in group["params"]}
        shares = {
            module: stepped & set(map(id, _resharded(module).parameters())) for module in filter(is_sharded, modules)
        }
        for module, share in shares.items():
            if share == stepped:
                return module
        if any(shares.values()):
            raise ValueError(
                "An optimizer has parameters of a sharded module and of another, so its state can't be gathered. "
                "Pass loop.track one module that holds them all, such as an nn.ModuleList."
            )
    return None


def _resharded(model: nn.Module) -> nn.Module:
    """`model` with its own shards again. After a forward pass with no backward one, it holds gathered copies."""
    layer: Any
    for layer in model.modules():
        if _is_a(layer, "FSDPModule"):
            layer.reshard()
    return model


def _is_zero(item: object) -> bool:
    return _is_a(item, "ZeroRedundancyOptimizer")


def _is_a(item: object, *names: str) -> bool:
    # By name: these classes have moved between versions of torch, and importing them takes a second.
    return any(kind.__name__ in names for kind in type(item).__mro__)
