"""Reads off a loss's autograd graph whether it is a mean or a sum over the batch's samples.

A part's mean must be weighted by its share of the samples, and a part's sum must not. Nothing is computed a second
time to find out, so the program sees no extra forward pass. Only the last few operations are looked at.
"""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

MEAN = "mean"
SUM = "sum"
UNKNOWN = "unknown"

_MOST_DEPTH = 12
_REDUCTIONS = {1: MEAN, 2: SUM}  # torch's numbers for them
_PASS_THROUGH = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Stack", "Gather")


class Term(NamedTuple):
    """One of the reductions that are added up to the loss."""

    kind: str
    values: float = 0  # in a mean, for each sample; 0 if unknown
    classes: int = 0  # that a classification chooses from


class Batch(NamedTuple):
    samples: int  # in the part that the loss is of
    accumulation: int  # the framework divides by this
    whole_count: float | None = None  # a sum that is divided by this is already a share of the whole
    is_given_the_count: bool = False  # by the framework, which makes it no coincidence


def read(loss: Any, batch: Batch) -> list[Term]:
    """`loss` is as the framework hands it to the backward pass: scaled, and divided by the accumulation."""
    node = loss.grad_fn
    if _name(node) == "Mul" and _name(_inputs(node)[0]) == "Div" and not any(_inputs(node)[1:]):
        node = _inputs(node)[0]  # past a GradScaler's factor
    if _name(node) == "Div" and not any(_inputs(node)[1:]) and _operand(node) == batch.accumulation:
        node = _inputs(node)[0]
    return list(_terms(node, batch, None, _MOST_DEPTH))


def is_summed(terms: Sequence[Term]) -> bool:
    return bool(terms) and all(term.kind == SUM for term in terms)


def why_inexact(readings: Sequence[Sequence[Term]]) -> str:
    """Why weighted parts don't add up to the whole batch's loss, by the terms of several batches. Empty if they do."""
    for terms in readings:
        if any(term.kind == SUM for term in terms) and not is_summed(terms):
            return "the loss adds a sum over the samples to other terms, and the sum now weighs less"
        if len(terms) != len(readings[0]):
            continue
        for term, first in zip(terms, readings[0]):
            if term.classes != first.classes:
                return "the loss compares a batch's samples with one another, and now sees only those of one part"
            if term.values and first.values and not math.isclose(term.values, first.values):
                return "the loss is a mean over frames, tokens or pairs, and each part is weighted by its samples"
    return ""


def _terms(node: Any, batch: Batch, divisor: float | None, depth: int) -> Iterator[Term]:
    """`divisor` is what the value has been divided by on its way to the loss."""
    name = _name(node)
    inputs = _inputs(node)
    reduction = _REDUCTIONS.get(getattr(node, "_saved_reduction", 0))
    if not depth:
        yield Term(UNKNOWN)
    elif reduction == MEAN or (name == "Mean" and not _is_of_scalars(node, batch)):
        yield _mean(node, batch)
    elif reduction == SUM or (name == "Sum" and not _is_of_scalars(node, batch)):
        yield _sum(node, batch, divisor)
    elif name in ("Div", "Mul") and inputs[0] is not None and not any(inputs[1:]):
        factor = _operand(node)
        if name == "Div":
            divisor = factor
        elif factor and math.isclose(factor * batch.samples, 1, rel_tol=1e-6):
            divisor = batch.samples
        yield from _terms(inputs[0], batch, divisor, depth - 1) if factor is not None else [Term(UNKNOWN)]
    elif name in (*_PASS_THROUGH, "Mean", "Sum") or (name == "Mul" and inputs[0] is None):
        for each in filter(None, inputs):
            yield from _terms(each, batch, divisor, depth - 1)
    else:
        yield Term(UNKNOWN)


def _mean(node: Any, batch: Batch) -> Term:
    if _name(node) == "NllLoss":  # it leaves out the targets that are padding
        return Term(MEAN, float(node._saved_total_weight) / batch.samples, node._saved_self.shape[-1])
    sizes = _input_sizes(node)
    return Term(MEAN, math.prod(sizes) / batch.samples if batch.samples in sizes else 0)


def _sum(node: Any, batch: Batch, divisor: float | None) -> Term:
    if divisor is not None:
        # Augmentation may double a part's rows, whose mean is then divided by the whole batch's count by chance.
        is_of_this_part = _input_sizes(node)[:1] == (batch.samples,) and divisor != batch.samples
        is_a_share = divisor == batch.whole_count and (batch.is_given_the_count or is_of_this_part)
        return Term(SUM) if is_a_share or divisor == 1 != batch.samples else Term(MEAN, divisor / batch.samples)
    if _name(node) == "Sum":
        is_over_samples = batch.samples in _input_sizes(node)[:2]
        # What was multiplied or divided just before may be a weighted mean. A sum over parameters is a penalty.
        if not is_over_samples or _name(_inputs(node)[0]) in ("Mul", "Div") or _is_of_parameters(node):
            return Term(UNKNOWN)
    return Term(SUM)


def _is_of_scalars(node: Any, batch: Batch) -> bool:
    """Whether it only joins losses that are reduced already, as DataParallel's replicas return them."""
    is_one_value = math.prod(_input_sizes(node)) == 1 < batch.samples
    return is_one_value or (_name(_inputs(node)[0]) == "Gather" and batch.samples not in _input_sizes(node))


def _is_of_parameters(node: Any) -> bool:
    return any(hasattr(each, "variable") for each in _inputs(_inputs(node)[0]))


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    """The nodes that feed this one, past the one that DDP puts around its outputs. None stands for a constant."""
    edges = getattr(node, "next_functions", ())
    return [each.next_functions[place][0] if _name(each) == "_DDPSink" else each for each, place in edges] or [None]


def _input_sizes(node: Any) -> tuple[int, ...]:
    saved = getattr(node, "_saved_self_sym_sizes", None)
    return tuple(saved if saved is not None else getattr(getattr(node, "_saved_self", None), "shape", ()))


def _operand(node: Any) -> float | None:
    """The constant in a multiplication or a division. None if it is more than one number."""
    other = getattr(node, "_saved_other", None)
    return None if other is None or getattr(other, "numel", lambda: 1)() != 1 else float(other)
