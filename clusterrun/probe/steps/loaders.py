"""Tells training batches from validation's, and remembers how the epoch stands and which samples are in the batch.

A loader trains if a backward pass follows its batch. Each pass over a loader has to show that anew.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from typing import Any, Callable

from ..measurements import EXHAUSTED
from ..state import ProbeState

_MOST_PREFETCHED = 256
_MOST_SAMPLES_NAMED = 64


class _Pass:
    """What is known of one loader's iterator."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = weakref.ref(iterator)
        self.data = id(iterator._dataset)
        self.length = _length_of(iterator)
        self.trains = False
        self.uncounted = 0  # batches that it gave before it was known to train
        self.coming: collections.deque[Any] = collections.deque(maxlen=_MOST_PREFETCHED)  # their indices


class Loaders:
    def __init__(self, state: ProbeState, torch: Any, describe_batch: Callable[[Any, Any], str]) -> None:
        self._state = state
        self._torch = torch
        self._describe_batch = describe_batch
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._last_pass: _Pass | None = None  # looking one up takes longer than all else that is done with it
        self._candidate: _Pass | None = None  # the last to give a batch that could be trained on
        self._training_data: int | None = None
        self._has_training_batch = False  # since the last backward pass
        self._indices: Any = None  # of the last batch

    def install(self, iterator_class: Any, observe: Callable[..., None]) -> Callable[..., Any]:
        """Note the indices that each loader draws. Returns the hook."""
        original = iterator_class._next_index

        @functools.wraps(original)
        def next_index(iterator: Any) -> Any:
            indices = original(iterator)
            observe(self._note_indices, iterator, indices)
            return indices

        iterator_class._next_index = next_index
        return next_index

    def batch_taken(self, iterator: Any, batch: Any) -> None:
        slot = self._state.slot
        this = self._pass_of(iterator)
        self._indices = self._indices_of(iterator, this)
        if this.trains:
            self._has_training_batch = True
            slot.training_batches += 1
            slot.epoch_batches = iterator._num_yielded
            if slot.epoch_batches == 1:  # a loader with persistent workers uses its iterator again
                slot.write("epoch_end", "")
        else:
            this.uncounted += 1
            slot.write("batch_aside", self._describe_batch(iterator, batch))
            if self._torch.is_grad_enabled():
                self._candidate = this
        begins_an_epoch = this is self._candidate and self._training_data in (None, this.data)
        slot.last_batch_aside = not (this.trains or begins_an_epoch)

    def no_batch(self, iterator: Any, error: BaseException) -> None:
        if self._pass_of(iterator).trains:
            self._state.slot.write("epoch_end", EXHAUSTED if type(error) is StopIteration else type(error).__name__)

    def backward_begins(self) -> None:
        slot = self._state.slot
        if self._candidate and not self._has_training_batch:
            self._candidate.trains = True
            self._training_data = self._candidate.data
            slot.training_batches += self._candidate.uncounted
            slot.epoch_batches = self._candidate.uncounted
            slot.epoch_length = self._candidate.length
            slot.write("epoch_end", "")
        self._candidate = None
        self._has_training_batch = False
        slot.last_batch_aside = False

    def last_samples(self) -> str:
        """The last batch's places in its data set, as far as they are plain numbers."""
        return " ".join(map(str, self._indices or ()))

    def _note_indices(self, iterator: Any, indices: Any) -> None:
        self._pass_of(iterator).coming.append(_as_places(indices))

    def _pass_of(self, iterator: Any) -> _Pass:
        found = self._last_pass
        if found is None or found.iterator() is not iterator:
            found = self._passes.get(iterator) or _Pass(iterator)
            self._last_pass = self._passes[iterator] = found
        return found

    @staticmethod
    def _indices_of(iterator: Any, this: _Pass) -> Any:
        # Workers are given batches ahead. Those that are still to come are the last ones that were drawn.
        ahead = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        is_known = getattr(iterator, "_in_order", True) and ahead < len(this.coming)
        return this.coming[-1 - ahead] if is_known else None


def _as_places(drawn: Any) -> tuple[int, ...]:
    """Empty unless they are a few plain numbers. Some samplers yield the data itself, which must not be kept alive."""
    indices = drawn if type(drawn) in (list, tuple) else [drawn]
    are_places = len(indices) <= _MOST_SAMPLES_NAMED and set(map(type, indices)) == {int}
    return tuple(indices) if are_places else ()


def _length_of(iterator: Any) -> int:
    """In batches, for torch's own samplers. Another's `__len__` may take long, or draw random numbers."""
    batches = iterator._index_sampler
    samples = getattr(batches, "sampler", batches)
    if all(type(each).__module__.startswith("torch.utils.data.") for each in (batches, samples)):
        with contextlib.suppress(TypeError):
            return len(batches)
    return 0
