"""The models under DistributedDataParallel, and the few things that Loop does to them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from clusterrun.training.checkpoint.sharded import is_sharded


class Replicas:
    def __init__(self) -> None:
        self.models: list[DistributedDataParallel] = []
        self._buffer_places: list[tuple[nn.Module, str]] = []

    def adopt(self, model: DistributedDataParallel) -> None:
        """Take over the sending of buffers. DDP sends them in forward, which not all ranks call equally often."""
        if any(model is known for known in self.models):
            return
        self.models.append(model)
        if model.broadcast_buffers:
            model.broadcast_buffers = False
            self._buffer_places += [
                (layer, name)
                for prefix, layer in model.module.named_modules()
                for name in layer._buffers
                if name not in layer._non_persistent_buffers_set
                and f"{prefix}.{name}".lstrip(".") not in model.parameters_to_ignore
            ]

    def buffers(self) -> list[torch.Tensor]:
        # Looked up afresh, as a layer may replace its buffer instead of writing to it.
        return [buffer for layer, name in self._buffer_places if (buffer := layer._buffers[name]) is not None]

    def reduce_in_next_pass(self, reduce: bool) -> None:
        for model in self.models:
            if model.require_backward_grad_sync != reduce:
                model.require_backward_grad_sync = reduce

    def check_reduced(self) -> None:
        """Raise now for an unused parameter. DDP would do so a step later, after unreduced gradients were committed."""
        for model in self.models:
            model._check_reducer_finalized()

    def idle_forward(self) -> torch.Tensor | None:
        """For a rank without samples: a loss whose backward pass joins the all-reduce, and adds nothing to it."""
        if not self.models:
            return None
        (model,) = self.models
        real = model.module
        model.module = _Idle(real)
        try:
            with torch.enable_grad():
                loss: torch.Tensor = model.forward(torch.zeros(()))
        finally:
            model.module = real
        return loss

    def why_lockstep(self, tracked: list[nn.Module]) -> str | None:
        """What, if anything, would hang unless all ranks have equally many micro-batches."""
        if any(map(is_sharded, tracked)):
            return "a sharded model"
        if any(isinstance(layer, nn.SyncBatchNorm) for model in self.models for layer in model.modules()):
            return "SyncBatchNorm"
        return None


class _Idle(nn.Module):
    """Stands in for a model on a rank without samples. Its output depends on every parameter, and adds no gradient."""

    def __init__(self, real: nn.Module) -> None:
        super().__init__()
        self._trained = [parameter for parameter in real.parameters() if parameter.requires_grad]
        embeddings = (layer for layer in real.modules() if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)))
        self._sparse = {id(layer.weight) for layer in embeddings if layer.sparse}

    def forward(self, _: torch.Tensor) -> Any:
        gradients = [_no_rows(parameter) if id(parameter) in self._sparse else None for parameter in self._trained]
        return _FixedGradients.apply(gradients, *self._trained)


class _FixedGradients(torch.autograd.Function):
    """Gives each parameter a ready-made gradient.

    DDP takes a gradient of None as "not used here", so a parameter that no rank used stays without one.
    """

    @staticmethod
    def forward(context: Any, gradients: list[torch.Tensor | None], *parameters: torch.Tensor) -> torch.Tensor:
        context.gradients = gradients
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *context.gradients


def _no_rows(weight: torch.Tensor) -> torch.Tensor:
    rows = torch.empty(1, 0, dtype=torch.int64, device=weight.device)
    return torch.sparse_coo_tensor(rows, weight.new_empty(0, weight.shape[1]), weight.shape, check_invariants=False)
