"""Tells whether a module has weights to train, quickly enough to ask in every step."""

from __future__ import annotations

from typing import Any


class TrainedWeights:
    """Torch's walk through a model is slow, and may pass a whole frozen backbone. So the last find is tried first.

    Only its name is kept, which holds no memory of the program's.
    """

    def __init__(self) -> None:
        self._layers: list[str] = []  # from the module down to the weight
        self._weight = ""

    def any_in(self, module: Any) -> bool:
        try:
            layer = module
            for name in self._layers:
                layer = layer._modules[name]
            if layer._parameters[self._weight].requires_grad:
                return True
        except (LookupError, AttributeError, RuntimeError):  # another model; a TorchScript one raises the last
            pass
        return self._search(module)

    def _search(self, module: Any) -> bool:
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                *self._layers, self._weight = name.split(".")
                return True
        return False
