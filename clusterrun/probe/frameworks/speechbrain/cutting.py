"""Takes the parts of a batch through a recipe's `fit_batch` and `evaluate_batch`, as one batch."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..cutting.parts import Part, parts_of, tensors_of
from ..integration import Integration
from ..patches import Patches

_FACTOR = "grad_accumulation_factor"
_INSTEAD = "set batch.size, and give {batch_size} to the recipe's --batch_size or to its dynamic sampler's budget"
_NO_ACCUMULATION = f"the recipe's fit_batch can't accumulate gradients; {_INSTEAD}"


class StartedWith:
    """Stands in for a loader, and starts it under `change`. Whoever else reads that loader gets whole batches."""

    def __init__(self, loader: Any, change: Callable[[Patches], None]) -> None:
        self._loader = loader
        self._change = change

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        with Patches() as patches:
            self._change(patches)
            batches: Iterator[Any] = iter(self._loader)
        return batches


class _NotYet(int):
    """An accumulation factor by which the loss is divided as ever, but at which no count of batches is a step."""

    def __rmod__(self, count: int) -> int:
        return 1


def class_that_fits(brain: Any) -> type:
    """The class whose `fit_batch` makes the backward pass. Those before it only wrap that, by calling `super()`."""
    classes = [cls for cls in type(brain).__mro__ if "fit_batch" in vars(cls)]
    return next((cls for cls in classes if "fit_batch" not in _names_in_fit_batch(cls)), classes[-1])


def accumulates(brain: Any) -> bool:
    return _FACTOR in _names_in_fit_batch(class_that_fits(brain))


def _names_in_fit_batch(cls: type) -> tuple[str, ...]:
    return inspect.unwrap(vars(cls)["fit_batch"]).__code__.co_names  # type: ignore[no-any-return]


def obstacle(brain: Any, loader_can_cut: bool) -> str:
    if not accumulates(brain):
        return _NO_ACCUMULATION
    return "" if loader_can_cut else f"the recipe's batches are not collated by a DataLoader; {_INSTEAD}"


class BatchInParts:
    def __init__(self, brain: Any, integration: Integration) -> None:
        self._brain = brain
        self._integration = integration
        self._cutter = integration.cutter
        self._fits = class_that_fits(brain)

    def fit(self, fit_batch: Callable[[Any], Any], parts: list[Part]) -> Any:
        """`fit_batch` is called once, with the last part. Where it gets to the backward pass, all parts are run."""
        tensors = tensors_of(parts[-1].batch)
        wrapped = type(self._brain).fit_batch is not self._fits.fit_batch  # type: ignore[attr-defined]

        def fit_all(original: Callable[..., Any], brain: Any, batch: Any) -> Any:
            versions_kept = [version for _, version in tensors_of(batch)] == [version for _, version in tensors]
            if batch is not parts[-1].batch or not versions_kept:
                self._integration.batches.refuse_to_cut(f"the recipe's fit_batch changes the batch; {_INSTEAD}")
            return self._fit_each(lambda part: original(brain, part), parts)

        if not wrapped:
            return self._fit_each(fit_batch, parts)
        with Patches() as patches:
            patches.wrap(self._fits, "fit_batch", fit_all)
            return fit_batch(parts[-1].batch)

    def _fit_each(self, fit_batch: Callable[[Any], Any], parts: list[Part]) -> Any:
        brain = self._brain
        factor = brain.grad_accumulation_factor
        steps = brain.step % factor == 0
        on_start = brain.on_fit_batch_start
        whole_count = sum(part.samples for part in parts if part.share)
        total = 0.0

        def on_end(original: Callable[..., Any], batch: Any, outputs: Any, loss: Any, *args: Any) -> Any:
            return original(batch, outputs, _added(total, loss, weight[0]), *args)

        for number, part in enumerate(parts, start=1):
            with Patches() as patches, self._cutter.weighted(part, factor, whole_count) as weight:
                start = (lambda batch, _: on_start(batch, steps)) if number == 1 else _nothing
                patches.set(brain, "on_fit_batch_start", start)
                if number == len(parts):
                    patches.wrap(brain, "on_fit_batch_end", on_end)
                    loss = fit_batch(part.batch)
                else:
                    loss = self._without_a_step(fit_batch, part, patches)
            total = _added(total, loss, weight[0])
        return total

    def _without_a_step(self, fit_batch: Callable[[Any], Any], part: Part, patches: Patches) -> Any:
        brain = self._brain
        patches.set(brain, "on_fit_batch_end", _nothing)
        for owner in brain, getattr(brain, "hparams", None):
            if hasattr(owner, _FACTOR):
                patches.set(owner, _FACTOR, _NotYet(getattr(owner, _FACTOR)))
        rates = self._learning_rates()
        hook = register_optimizer_step_pre_hook(lambda *_: self._integration.batches.refuse_to_cut(_NO_ACCUMULATION))
        try:
            loss = fit_batch(part.batch)
        finally:
            hook.remove()
        if self._learning_rates() != rates:
            self._integration.batches.refuse_to_cut(
                f"the recipe's fit_batch moves the schedule at each call; {_INSTEAD}"
            )
        return loss

    def _learning_rates(self) -> list[float]:
        optimizers = [each for each in vars(self._brain).values() if isinstance(each, torch.optim.Optimizer)]
        return [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]

    def evaluate(self, evaluate_batch: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        parts = parts_of(batch)
        if parts is None:
            return evaluate_batch(batch, *args, **kwargs)
        total = 0.0
        for part in parts:
            loss = evaluate_batch(part.batch, *args, **kwargs)
            total = _added(total, loss, 1.0 if self._cutter.loss_is_summed else part.share)
        return total


def _added(total: Any, loss: Any, weight: float) -> Any:
    """A recipe may return anything for a loss. What is no tensor is passed on as it is."""
    return total + weight * loss if isinstance(loss, torch.Tensor) and not isinstance(total, (dict, tuple)) else loss


def _nothing(*_: Any, **__: Any) -> None:
    pass
