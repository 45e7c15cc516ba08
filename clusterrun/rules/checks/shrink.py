"""Whether a shrink reached the program, judged by its batches before and after.

`batch.size` may count samples, seconds or tokens, so it is never compared with what was seen. The two attempts are
compared with each other: fixed batches by their samples, and dynamic ones by the elements of their largest tensor,
which is what their budget bounds. A shrink at least halves the size, so a clear fall or none at all decides. Anything
in between is left unknown.
"""

from __future__ import annotations

from collections.abc import Sequence

from clusterrun.records.attempt import Attempt
from clusterrun.records.batch import Batch
from clusterrun.records.decisions import Shrink
from clusterrun.records.observations import Observations, SeenBatches, ShrinkEffect

_FELL = 0.7
_STAYED = 0.85
_ENOUGH_STEPS = 3  # the first may be an epoch's short last one
_ENOUGH_DYNAMIC_BATCHES = 8
_FEWEST_DYNAMIC_BATCHES = 3


def unchecked_shrink(earlier: Sequence[Attempt], batch: Batch) -> Attempt | None:
    """The attempt whose shrink led to `batch`, unless that has been seen to work."""
    for attempt in reversed(earlier):
        if isinstance(attempt.decision, Shrink):
            return attempt if attempt.decision.batch == batch else None
        if attempt.shrink_effect and attempt.shrink_effect.size_took:
            return None
    return None


def judge_shrink(before: Attempt, asked: Batch, seen: Observations, *, ended: bool) -> ShrinkEffect | None:
    """None while too little has been seen. Once the attempt has `ended`, less has to do."""
    old = before.outcome.observed.batches
    new = seen.batches
    if not (old.batches and new.batches) or old.from_inputs != new.from_inputs:
        return None
    if seen.ranks and before.outcome.observed.ranks not in (0, seen.ranks):
        return None  # a global batch is now divided differently
    if new.steps < _ENOUGH_STEPS and not ended:
        return None
    is_dynamic = old.samples_vary or new.samples_vary
    size_took = _dynamic_size_took(old, new, ended) if is_dynamic else _fixed_size_took(old, new, before.batch)
    if size_took is None:
        return None

    # An attempt that ran out of memory in its first step is taken to have had the accumulation that it was given.
    old_passes = old.passes_in_a_step or before.batch.accumulation
    old_batches = old.batches_in_a_step or before.batch.accumulation
    figures = f"{_describe(new, new.passes_in_a_step)}, against {_describe(old, old.passes_in_a_step)} before"
    # A loader that fetches ahead, as Accelerate's does, gives the first step a batch too many.
    few_steps = min(old.steps, new.steps) < _ENOUGH_STEPS
    if not size_took:
        more_in_a_step = new.passes_in_a_step != old_passes if few_steps else new.batches_in_a_step != old_batches
        changed = bool(new.steps) and more_in_a_step
        return ShrinkEffect(False, accumulation_ignored=False, effective_changed=changed, seen=figures)
    if asked.accumulation == before.batch.accumulation:
        return ShrinkEffect(True, accumulation_ignored=False, effective_changed=True, seen=figures)
    if not new.steps:
        return None
    if is_dynamic or new.samples == old.samples:
        same = new.passes_in_a_step * before.batch.accumulation == old_passes * asked.accumulation
    else:
        same_by_batches = new.samples * new.batches_in_a_step == old.samples * old_batches
        same_by_passes = new.samples * new.passes_in_a_step == old.samples * old_passes
        same = same_by_batches or (few_steps and same_by_passes)
    if same:
        return ShrinkEffect(True, accumulation_ignored=False, effective_changed=False, seen=figures)
    if new.steps < _ENOUGH_STEPS:
        return None
    ignored = new.passes_in_a_step == old_passes
    return ShrinkEffect(True, ignored, effective_changed=True, seen=figures) if ignored or not is_dynamic else None


def judge_cut(before: Attempt, asked: Batch, seen: Observations) -> ShrinkEffect | None:
    """For a shrink that was made by cutting. None while too little has been seen."""
    attachment = seen.attachment
    if attachment is None:
        return None
    if attachment.obstacle:
        return ShrinkEffect(False, accumulation_ignored=False, effective_changed=False, seen=attachment.obstacle)
    if attachment.parts < asked.parts:
        return None
    old = before.outcome.observed.batches
    new = seen.batches
    figures = f"each batch in {attachment.parts} parts"
    if old.batches and new.batches:
        figures = f"{_describe(new, new.passes_in_a_step)}, against {_describe(old, old.passes_in_a_step)} before"
    return ShrinkEffect(True, accumulation_ignored=False, effective_changed=False, seen=figures)


def _fixed_size_took(old: SeenBatches, new: SeenBatches, old_batch: Batch) -> bool | None:
    split = _share_in_a_pass(new) / _share_in_a_pass(old)
    if split * new.samples <= _FELL * old.samples:
        return True
    if new.samples != old.samples:
        return None
    # The same count. It settles the matter if it is known to be a count of samples, and not some other dimension.
    elements = new.elements / old.elements if old.elements else 1.0
    if elements <= _FELL and not new.samples_declared:  # as with time first, and as many frames as samples before
        return None if new.elements_vary and old.samples == old_batch.size else True
    if old.samples == old_batch.size or (new.samples_declared and new.samples > 1 and new.elements_vary):
        return False
    if elements <= _FELL:
        return True
    return False if elements >= _STAYED and not new.from_inputs else None


def _dynamic_size_took(old: SeenBatches, new: SeenBatches, ended: bool) -> bool | None:
    needed = _FEWEST_DYNAMIC_BATCHES if ended else _ENOUGH_DYNAMIC_BATCHES
    if old.batches < _FEWEST_DYNAMIC_BATCHES or new.batches < needed or not old.elements:
        return None
    share = (new.elements * _share_in_a_pass(new)) / (old.elements * _share_in_a_pass(old))
    if share <= _FELL:
        return True
    return False if share >= _STAYED and not new.from_inputs else None


def _share_in_a_pass(seen: SeenBatches) -> float:
    """Below 1 for a program that loads a whole step's batch, and splits it among its backward passes itself."""
    return min(1.0, seen.batches_in_a_step / seen.passes_in_a_step) if seen.steps else 1.0


def _describe(seen: SeenBatches, passes: int) -> str:
    about = "about " if seen.samples_vary else ""
    text = f"batches of {about}{seen.samples} sample{'' if seen.samples == 1 else 's'}"
    if seen.samples_vary or not seen.samples_declared:
        text += f" ({seen.elements:,} values)" if not seen.elements_vary else f" (up to {seen.elements:,} values)"
    if passes:
        text += f" and {passes} backward pass{'' if passes == 1 else 'es'} a step"
    return text
