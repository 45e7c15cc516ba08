"""Measures the training batches: how large they are, how many make a step, and how many are lost to caught OOMs.

Batches are seen as a DataLoader hands them out. Those taken without gradients are validation's. So are most of those
between two steps that are far more than the backward passes, so such a step is left out. For a program that has no
DataLoader, the input of its model is looked at instead, in the first few steps.

Measuring a batch takes too long to do in every quick step. So after the first steps, only some are measured. Lost
batches are counted in all.
"""

from __future__ import annotations

import collections
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Mapping
from typing import Any, Iterator, NamedTuple

from ..state import ProbeState

_RECENT = 64
_MOST_IN_A_STEP = 512
_EARLY_STEPS = 16  # each of these is reported at once
_REPORT_EVERY = 32  # measured steps
_ALWAYS_MEASURED_STEPS = 256
_SECONDS_BETWEEN_MEASURED_STEPS = 0.1
_MOST_ITEMS = 32  # looked at in each list or mapping of a batch


class _Size(NamedTuple):
    samples: int
    elements: int  # of the largest tensor, padding included: what a dynamic sampler keeps within its budget


class BatchMeter:
    def __init__(self, state: ProbeState, torch: Any) -> None:
        self._state = state
        self._torch = torch
        self._this_step: collections.deque[_Size] = collections.deque(maxlen=_MOST_IN_A_STEP)
        self._recent: collections.deque[_Size] = collections.deque(maxlen=_RECENT)
        self._recent_steps: collections.deque[tuple[int, int]] = collections.deque(maxlen=_RECENT)  # batches, passes
        self._backwards_at_step = 0
        self._taken = 0
        self._measures_this_step = True
        self._measured_steps = 0
        self._next_measurement = 0.0  # by the monotonic clock
        self._input_hook: Any = None
        self._from_inputs = False
        self._samples_declared = False
        # As they were when the last batch was taken.
        self._dataset = 0
        self._backwards = 0
        self._oom_errors = 0
        self._trained_on: set[int] = set()

    def batch_taken(self, loader_iterator: Any, batch: Any) -> None:
        dataset = id(getattr(loader_iterator, "_dataset", None)) if self._torch.is_grad_enabled() else 0
        has_steps = bool(self._state.slot.optimizer_steps)
        if dataset != self._dataset and not has_steps:
            self._this_step.clear()  # whatever the program read before it began to train
        self._look_back(dataset, is_first=getattr(loader_iterator, "_num_yielded", 0) == 1)
        for size in self._measure(loader_iterator, batch) if dataset and self._measures_this_step else ():
            self._this_step.append(size)
            self._taken += 1
            # The first step may never end, if its batch is the one that doesn't fit.
            if not has_steps and (self._taken <= _EARLY_STEPS or not self._taken % _REPORT_EVERY):
                self._report(list(self._this_step)[-_RECENT:])

    def loader_ended(self, loader_iterator: Any) -> None:
        """An epoch's last batch can be lost too, though no next one follows it."""
        dataset = id(getattr(loader_iterator, "_dataset", None))
        if dataset == self._dataset and dataset in self._trained_on:
            self._look_back(dataset, is_first=False)

    def step_ended(self) -> None:
        slot = self._state.slot
        passes = slot.backwards_begun - self._backwards_at_step
        self._backwards_at_step = slot.backwards_begun
        if self._measures_this_step:
            self._record_step(passes)
        now = time.monotonic()
        self._measures_this_step = now >= self._next_measurement or self._measured_steps < _ALWAYS_MEASURED_STEPS
        if self._measures_this_step:
            self._next_measurement = now + _SECONDS_BETWEEN_MEASURED_STEPS

    def describe(self, loader_iterator: Any, batch: Any) -> str:
        """A batch's size in words, which stay the same for the same batch. Empty where it has no size to see."""
        declared_in_training = self._samples_declared
        size = max(self._measure(loader_iterator, batch), default=None)
        declared, self._samples_declared = self._samples_declared, declared_in_training
        if size is None:
            return ""
        samples = f"{size.samples} sample{'' if size.samples == 1 else 's'}"
        return samples if declared else f"{samples} ({size.elements:,} values)"

    def _record_step(self, passes: int) -> None:
        self._measured_steps += 1
        batches = len(self._this_step)
        if passes and batches <= 2 * passes + 2:
            self._recent.extend(self._this_step)
            self._recent_steps.append((passes if self._from_inputs else batches, passes))
        self._this_step.clear()
        early = self._measured_steps <= _EARLY_STEPS
        if early or not self._measured_steps % _REPORT_EVERY:
            self._report(list(self._recent))
        self._stop_looking_at_inputs()
        if early and not self._taken:
            self._look_at_next_input()

    def _look_back(self, dataset: int, *, is_first: bool) -> None:
        """The last batch is lost if memory ran out, and the program takes the next one without a backward pass.

        A search for the batch size loses none: it begins again, with the first batch of a loader.
        """
        slot = self._state.slot
        is_for_training = dataset and (dataset in self._trained_on or not slot.backwards)
        ran_out = slot.oom_errors != self._oom_errors
        if slot.backwards != self._backwards:
            self._trained_on.add(self._dataset)
        elif ran_out and is_first:
            self._this_step.clear()
        elif ran_out and dataset == self._dataset and is_for_training:
            slot.lost_batches += 1
            if self._this_step:
                self._this_step.pop()
        self._dataset = dataset
        self._backwards = slot.backwards
        self._oom_errors = slot.oom_errors

    def _measure(self, loader_iterator: Any, batch: Any) -> list[_Size]:
        """One size, or one for each part of a batch that a framework's integration has cut."""
        if type(batch).__name__ == "Parts" and hasattr(batch, "clusterrun_parts"):
            self._samples_declared = True
            return [_Size(part.samples, self._largest(part.batch)) for part in batch.clusterrun_parts]
        tensors = [tensor for tensor in self._tensors_in(batch) if tensor.dim()]
        sampler: Any = getattr(loader_iterator, "_index_sampler", None)
        sampler = getattr(sampler, "__dict__", {}).get("program_sampler", sampler)  # past an integration's recorder
        self._samples_declared = type(sampler) is self._torch.utils.data.BatchSampler
        if self._samples_declared:
            samples = sampler.batch_size  # however the samples are collated: time first, packed, or as a list
        elif tensors:
            samples = statistics.mode(tensor.shape[0] for tensor in tensors)
        else:
            return []
        return [_Size(samples, max((tensor.numel() for tensor in tensors), default=0))]

    def _largest(self, batch: Any) -> int:
        return max((int(tensor.numel()) for tensor in self._tensors_in(batch)), default=0)

    def _tensors_in(self, value: Any, depth: int = 3) -> Iterator[Any]:
        if isinstance(value, self._torch.Tensor):
            if not getattr(value, "is_nested", False):
                yield value
        elif depth and not isinstance(value, (str, bytes, int, float)):
            if isinstance(value, Mapping):
                items: Any = value.values()
            else:
                items = value if isinstance(value, (list, tuple)) else getattr(value, "__dict__", {}).values()
            for item, _ in zip(items, range(_MOST_ITEMS)):
                yield from self._tensors_in(item, depth - 1)

    def _look_at_next_input(self) -> None:
        """A hook on all modules, which removes itself at the first call. torch.compile would have to trace it."""
        if not getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("stats"):
            self._input_hook = self._torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, _module: Any, inputs: Any) -> None:
        if getattr(getattr(self._torch, "compiler", None), "is_compiling", bool)():
            return
        tensor = None
        with contextlib.suppress(Exception):  # an odd input must not fail the program's forward pass
            tensor = next(each for each in self._tensors_in(inputs) if each.dim())
        if tensor is not None:
            self._stop_looking_at_inputs()
            if self._torch.is_grad_enabled() and not self._taken and isinstance(tensor.shape[0], int):
                self._this_step.append(_Size(tensor.shape[0], tensor.numel()))
                self._from_inputs = True

    def _stop_looking_at_inputs(self) -> None:
        if self._input_hook is not None:
            self._input_hook.remove()
            self._input_hook = None

    def _report(self, sizes: list[_Size]) -> None:
        """As JSON with the fields of `SeenBatches`. Medians, so that an epoch's short last batch doesn't count."""
        slot = self._state.slot
        if slot.rank > 0:
            return
        report: dict[str, Any] = {"steps": len(self._recent_steps), "from_inputs": self._from_inputs}
        if self._recent_steps:
            report["batches_in_a_step"] = max(1, statistics.median_high(count for count, _ in self._recent_steps))
            report["passes_in_a_step"] = statistics.median_high(passes for _, passes in self._recent_steps)
        if sizes:
            samples = statistics.median_high(size.samples for size in sizes)
            # A sample that is over a dynamic sampler's budget makes a batch of its own, whatever the budget.
            elements = sorted(size.elements for size in sizes if size.samples > 1 or samples == 1)
            report["batches"] = len(sizes)
            report["samples"] = samples
            report["samples_vary"] = sum(size.samples == samples for size in sizes) < 0.75 * len(sizes)
            report["samples_declared"] = self._samples_declared
            report["elements"] = elements[len(elements) * 9 // 10]
            report["elements_vary"] = elements[len(elements) // 4] != elements[-1]
        slot.write("seen_batches", json.dumps(report))
