"""The one weight that is read in every step.

A non-finite loss spoils nearly all weights at once, so this value dates most divergences. On a GPU it is copied to the
host without waiting, and the copies are looked at only once a divergence is known.
"""

from __future__ import annotations

import collections
import math
from typing import Any

from .finite_values import readable

_REMEMBERED_STEPS = 1024
_MOST_HELD_BYTES = 2**20  # a view keeps all the memory beneath it, even after the program has let go of that


class Sentinel:
    def __init__(self, torch: Any) -> None:
        self.place: tuple[int, int] | None = None  # of its parameter: the group, and the index in that
        self._torch = torch
        self._copies: collections.deque[tuple[int, Any]] = collections.deque(maxlen=_REMEMBERED_STEPS)
        self._view: Any = None
        self._address = 0  # of `_view` when it was made

    def read(self, groups: list[dict[str, Any]], step: int) -> bool:
        """False if it is known to be non-finite."""
        if self.place is None:
            return True
        group, index = self.place
        try:
            value = self._first_value(groups[group]["params"][index])
        except (IndexError, AttributeError, RuntimeError):  # the program has rearranged its parameters
            self.place = self._view = None
            return True
        if value.is_cuda:
            self._copies.append((step, value.to("cpu", non_blocking=True)))
            return True
        return _is_finite(value)

    def _first_value(self, parameter: Any) -> Any:
        """Making a view costs more than reading it, so the last one is used for as long as the memory is the same."""
        if self._view is not None and parameter.data_ptr() == self._view.data_ptr() == self._address:
            return self._view
        self._view = None
        if type(parameter) is not self._torch.nn.Parameter or parameter.is_sparse:
            return readable(parameter).as_strided((), ())
        view = parameter.data.as_strided((), ())
        if 0 < view.untyped_storage().size() <= _MOST_HELD_BYTES:
            self._view, self._address = view, view.data_ptr()
        return view

    def first_spoiled_step(self, step: int) -> int:
        """`step`, or an earlier one that the copies show. For after a wait for the device, when all have arrived."""
        for earlier, value in reversed(self._copies):
            if _is_finite(value):
                break
            step = earlier
        return step

    def drop_copies(self) -> None:
        self._copies.clear()


def _is_finite(value: Any) -> bool:
    return math.isfinite(abs(value.item()))
