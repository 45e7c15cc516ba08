"""Follows whether one optimizer's parameters are finite, and since which step they are not.

Reading all of them takes long in a large model, so the caller says when there is time for it. In between, one value is
read in each step: the sentinel.

On a GPU, both readings are queued behind the program's own work, and looked at in a later step. The host waits only for
the first reading, and to confirm one that was not finite.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from .finite_values import Baseline, readable
from .sentinel import Sentinel

_GPU_BYTES_PER_SECOND = 500e9  # a cautious guess, to charge a queued reading for its time on the device


class Spoiled(NamedTuple):
    step: int  # the first after which a non-finite weight was seen
    finite_step: int | None  # the last after which all were seen finite
    since: float  # by the monotonic clock
    shapes: list[tuple[int, ...]]  # of the parameters that are not finite


class _QueuedReading(NamedTuple):
    step: int
    norms: list[Any]  # in host memory, and valid once the events are done
    events: list[Any]


class OptimizerWeights:
    def __init__(self, torch: Any, groups: list[dict[str, Any]], step: int) -> None:
        self.groups = groups  # the optimizer's own list; empty once the optimizer is gone
        self.step = step  # the last in which the weights were changed
        self.spoiled: Spoiled | None = None
        self.finite_shapes: set[tuple[int, ...]] = set()  # which only parameters have that began finite
        self.count = 0
        self.on_gpu = False
        self._torch = torch
        self._baseline = Baseline()
        self._finite_step: int | None = None
        self._sentinel = Sentinel(torch)
        self._witness: Any = None
        self._queued: _QueuedReading | None = None

    def parameters(self) -> list[Any]:
        return [parameter for group in self.groups for parameter in group["params"]]

    def start_at(self, step: int) -> None:
        """Correct the count of steps, for weights that no step has changed yet."""
        self.step = step
        if self._finite_step is not None:
            self._finite_step = step

    def follow(self, has_time: bool) -> float:
        """For each step. Returns the seconds of work that it has left for the GPU."""
        looks_finite = self._sentinel.read(self.groups, self.step)
        if self._queued is not None:
            if all(event.query() for event in self._queued.events):
                self._collect(self._queued)
        elif self.on_gpu and looks_finite and self.count:
            return self._queue() if has_time or self.spoiled else 0.0
        elif has_time or self.spoiled or not looks_finite or not self.count:
            self.check()
            if not looks_finite and not self.spoiled:  # a mask has taken the sentinel's place
                self._survey(self.parameters())
        return 0.0

    def check(self) -> None:
        """Read all the weights now."""
        if not self.groups:
            if self._witness is not None and not self._baseline.spoiled([self._witness]):
                self.spoiled = self._witness = None
            return
        parameters = self.parameters()
        shapes = [tuple(parameter.shape) for parameter in self._baseline.spoiled(parameters)]
        if not shapes:
            self.spoiled = None
            self._finite_step = self.step
        elif self.spoiled:
            self.spoiled = self.spoiled._replace(shapes=shapes)
        else:
            first_step = self._sentinel.first_spoiled_step(self.step)
            self.spoiled = Spoiled(first_step, self._finite_step, time.monotonic(), shapes)
        self._queued = None
        self._sentinel.drop_copies()
        if len(parameters) != self.count or self._sentinel.place is None:
            self._survey(parameters)

    def keep_a_witness(self) -> None:
        """For when the optimizer goes: hold on to the smallest spoiled parameter, which will show a rollback."""
        spoiled = self._baseline.spoiled(self.parameters()) if self.spoiled else []
        self._witness = min(spoiled, key=lambda parameter: parameter.numel(), default=None)

    def _survey(self, parameters: list[Any]) -> None:
        """Note what the parameters are like, and make the smallest that is trained the sentinel."""
        was_finite = self._baseline.was_finite
        known = [each for each in parameters if self._baseline.knows(each)]
        self.count = len(parameters)
        self.on_gpu = any(each.is_cuda for each in known)
        masked_shapes = {tuple(each.shape) for each in known if not was_finite(each)}
        self.finite_shapes = {tuple(each.shape) for each in known} - masked_shapes
        places = [
            (each.numel(), number, place)
            for number, group in enumerate(self.groups)
            for place, each in enumerate(group["params"])
            if each.requires_grad and was_finite(each)
        ]
        self._sentinel.place = min(places)[1:] if places else None

    def _queue(self) -> float:
        torch = self._torch
        alike: dict[tuple[Any, Any], list[Any]] = {}
        for parameter in self.parameters():
            values = readable(parameter)
            if values is not None and (self._baseline.was_finite(parameter) or not self._baseline.knows(parameter)):
                alike.setdefault((values.device, values.dtype), []).append(values)
        reading = _QueuedReading(self.step, [], [])
        size = 0
        for (device, _), tensors in alike.items():
            reading.norms.append(torch.stack(torch._foreach_norm(tensors)).to("cpu", non_blocking=True))
            if device.type == "cuda":
                reading.events.append(torch.cuda.current_stream(device).record_event())
                size += sum(each.numel() for each in tensors) * tensors[0].element_size()
        self._queued = reading
        return size / _GPU_BYTES_PER_SECOND

    def _collect(self, reading: _QueuedReading) -> None:
        self._queued = None
        if all(bool(norms.isfinite().all()) for norms in reading.norms):
            self.spoiled = None
            self._finite_step = reading.step
        else:
            self.check()  # a norm can overflow though all its values are finite
