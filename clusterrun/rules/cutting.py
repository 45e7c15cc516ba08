"""When a shrink is made by cutting the program's batches into parts, and whether that was seen to work.

A framework's integration does the cutting. It needs no placeholder, and leaves the steps and their samples as they are.
"""

from __future__ import annotations

from dataclasses import replace

from clusterrun.records.batch import Batch
from clusterrun.records.decisions import Shrink, Stop
from clusterrun.records.observations import Observations

_MOST_PARTS = 256


def can_cut(seen: Observations) -> bool:
    return seen.attachment is not None and not seen.attachment.obstacle


def cut(batch: Batch, seen: Observations, least_samples: int) -> Shrink | Stop:
    """Twice as many parts, unless those of the attempt that has failed were as small as they can be."""
    assert seen.attachment
    least = max(least_samples, seen.attachment.least_samples)
    samples = seen.batches.samples
    # Batches that are filled by duration may be larger than the typical one.
    is_smallest = 0 < samples < 2 * least and not seen.batches.samples_vary
    if is_smallest or batch.parts >= _MOST_PARTS:
        if least == 1:
            return Stop("the batches are cut down to single samples already")
        limit = "batch.min" if least == least_samples else "what BatchNorm needs"
        return Stop(f"smaller parts would go below {limit} ({least})")
    parts = 2 * batch.parts
    return Shrink(
        f"each batch is cut into {parts} parts, to keep the samples of every step", replace(batch, parts=parts)
    )


def batch_in_force(asked: Batch, seen: Observations) -> Batch:
    """Where the smaller size has no effect, the integration goes back to the size before, and cuts instead."""
    attachment = seen.attachment
    if attachment is None or attachment.size in (None, asked.size) or attachment.parts == 1:
        return asked
    return Batch(attachment.size, attachment.accumulation, attachment.parts)
