"""Reads tensors for NaN and infinity. It changes nothing, draws no random number, and starts no collective."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Mapping
from typing import Any, Iterable, Iterator

_GPU_PIECE_VALUES = 2**24  # bounds the memory that a count takes
_SERIAL_VALUES = 2**15  # torch starts no threads for so few
_MOST_DEPTH = 8
_SETTLE_SECONDS = 10


def readable(tensor: Any) -> Any:
    """This rank's values of `tensor`, as a plain tensor of real numbers. None if it has none that can be read."""
    torch = sys.modules["torch"]
    try:
        values = getattr(tensor, "_local_tensor", tensor).detach()
        if values.layout != torch.strided:
            values = values._values() if values.is_sparse else values.values()
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        is_plain = type(values) is torch.Tensor and values.device.type in ("cpu", "cuda")
        is_real = values.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
        # A sharded model frees the storage under a parameter while it is not in use.
        return values if is_plain and is_real and values.numel() and values.untyped_storage().size() else None
    except (RuntimeError, ValueError, TypeError, AttributeError):  # such as a lazy parameter
        return None


def count_non_finite(values: Any) -> int:
    """How many of the `readable` values are NaN or infinite. It waits for the device."""
    # A sum is the quickest test, but large finite values can overflow it.
    suspects = (piece for piece in _pieces(values) if not math.isfinite(piece.sum().item()))
    return sum(piece.numel() - int(piece.isfinite().sum()) for piece in suspects)


def has_nan(values: Any) -> bool:
    return any(math.isnan(piece.max().item()) for piece in _pieces(values))


def _is_masked(values: Any) -> bool:
    """Whether some values are finite, and all the others are -inf."""
    largest = [piece.max().item() for piece in _pieces(values)]
    return all(each < math.inf for each in largest) and any(map(math.isfinite, largest))


def _pieces(values: Any) -> Iterable[Any]:
    # Torch's threads spin for milliseconds after their work, and it aborts if memory is too short to start them.
    size = _GPU_PIECE_VALUES if values.is_cuda else _SERIAL_VALUES
    if values.numel() <= size:
        return (values,)
    if values.is_contiguous():
        values = values.view(-1)
    pieces: Iterable[Any] = values.split(max(1, size * len(values) // values.numel()))
    return pieces


def mostly_nan(tensors: list[Any]) -> bool:
    """Whether more than half of these hold NaN. No mask or unused parameter looks like that."""
    return 2 * sum(map(has_nan, tensors)) > len(tensors)


def device_settles(tensors: Iterable[Any]) -> bool:
    """Wait a little for the GPUs that hold these. False for one that is stuck, where a reading would never return."""
    cuda = sys.modules["torch"].cuda
    give_up = time.monotonic() + _SETTLE_SECONDS
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        while not cuda.current_stream(device).query():
            if time.monotonic() > give_up:
                return False
            time.sleep(0.001)
    return True


def tensors_in(contents: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor in an object that is about to be saved, with its key. Of a module, only the parameters."""
    torch = sys.modules["torch"]
    seen: set[int] = set()

    def walk(key: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            yield key, value
        elif isinstance(value, torch.nn.Module):
            yield from value.named_parameters()
        elif depth and not isinstance(value, (str, int, float, type)) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, (list, tuple)):
                items = [(key, item) for item in value]
            else:
                items = list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items())
            for name, item in items:
                yield from walk(str(name), item, depth - 1)

    return walk("", contents, _MOST_DEPTH)


class Baseline:
    """How many non-finite values each parameter had when it was first seen, or was last masked with -inf.

    It holds no reference to a parameter: a strong one would keep its memory, and torch refuses to swap a tensor that
    has a weak one.
    """

    def __init__(self) -> None:
        self._allowed: dict[tuple[int, Any], int] = {}

    def spoiled(self, parameters: Iterable[Any]) -> list[Any]:
        """Those that have more non-finite values than at first. It waits for the device."""
        found = [(parameter, _key(parameter), readable(parameter)) for parameter in parameters]
        counts = {key: count_non_finite(values) for _, key, values in found if values is not None}
        is_first = not self._allowed
        if is_first and any(counts.values()) and mostly_nan([values for _, key, values in found if key in counts]):
            self._allowed = dict.fromkeys(counts, 0)  # these are no masks: it has loaded diverged weights
        still_there = {key: self._allowed[key] for _, key, _ in found if key in self._allowed}
        self._allowed = {**counts, **still_there}
        for _, key, values in found:
            if key in counts and counts[key] > self._allowed[key] and _is_masked(values):
                self._allowed[key] = counts[key]  # as when a search prunes one of its choices
        return [parameter for parameter, key, _ in found if key in counts and counts[key] > self._allowed[key]]

    def was_finite(self, parameter: Any) -> bool:
        return self._allowed.get(_key(parameter)) == 0

    def knows(self, parameter: Any) -> bool:
        return _key(parameter) in self._allowed


def _key(parameter: Any) -> tuple[int, Any]:
    """With its shape, because an id is used again. A lazy parameter has no shape yet."""
    return id(parameter), None if hasattr(parameter, "materialize") else parameter.shape
