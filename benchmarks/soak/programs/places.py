"""Tells a listener of each place that a toy program passes. The program's own code stays as it is."""

import atexit
import functools
from collections.abc import Callable
from typing import Any

import torch
import toy
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data._utils.fetch import _MapDatasetFetcher


def listen(reach: Callable[..., None]) -> None:
    """`reach` gets the place's name, and what is at hand there: the loss, or the arguments of `torch.save`."""

    def in_a_training_pass(_samples: list[int], loss: torch.Tensor) -> None:
        reach("forward", loss)
        loss.register_hook(lambda _: reach("backward"))

    _call_first(toy.LEDGER, "trained_on", in_a_training_pass)
    _call_first(toy.LEDGER, "validated_on", lambda *_: reach("validation"))
    _call_first(toy.LEDGER, "epoch_ends", lambda: reach("epoch's end"))
    _call_first(_MapDatasetFetcher, "fetch", lambda *_: reach("loading"))
    _call_first(torch, "save", lambda contents, target, **_: reach("saving", contents, target))
    register_optimizer_step_pre_hook(lambda *_: reach("optimizer's start"))
    register_optimizer_step_post_hook(lambda *_: reach("optimizer's end"))
    atexit.register(reach, "exit")
    reach("start")


def _call_first(owner: object, name: str, first: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def both(*arguments: Any, **options: Any) -> Any:
        first(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, both)
