"""A Trainer's state at a committed step, and how one rank writes it as a Lightning checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from ..integration import SHARDED
from ..saving.snapshot import Snapshot, Weights, is_sharded

PLACE_KEY = "clusterrun"

_WHOLE_ON_EACH_RANK = {"SingleDeviceStrategy", "DDPStrategy"}
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


def shards(trainer: Any) -> bool:
    return bool(_class_names(trainer.strategy) & _SHARDING) or is_sharded(trainer.lightning_module, trainer.optimizers)


def why_no_rank_saves_alone(trainer: Any) -> str:
    if shards(trainer):
        return SHARDED
    if not _class_names(trainer.strategy) & _WHOLE_ON_EACH_RANK:
        return f"it is not known whether one rank holds all the state under {type(trainer.strategy).__name__}"
    writer = trainer.strategy.checkpoint_io
    if type(getattr(writer, "checkpoint_io", writer)).__name__ != "TorchCheckpointIO":
        return f"{type(writer).__name__} has a format of its own"
    return ""


def _class_names(value: Any) -> set[str]:
    return {cls.__name__ for cls in type(value).__mro__}


class TrainerState:
    def __init__(self, trainer: Any, place: Callable[[bool], Callable[[], dict[str, Any]]]) -> None:
        self._trainer = trainer
        self._place = place
        self._dump = type(trainer._checkpoint_connector).dump_checkpoint
        self._loops = list(_loops_in(trainer.fit_loop, ""))
        self._counters = {
            prefix + name: value
            for prefix, loop in self._loops
            for name, value in vars(loop).items()
            if _is_a_counter(value)
        }
        self._all_counters = [each for counter in self._counters.values() for each in _counters_in(counter)]

    def weights(self) -> Weights:
        return Weights([self._trainer.lightning_module], list(self._trainer.optimizers))

    def writer(self, snapshot: Snapshot, *, step_just_ended: bool) -> Callable[[Path], Path]:
        trainer = self._trainer
        step = trainer.global_step
        place = self._place(step_just_ended)
        # Lightning's own `state_dict` of a loop takes ten times as long, so it is put together only for a write.
        counts = [vars(counter).copy() for counter in self._all_counters]
        loops = snapshot.frozen([loop.on_save_checkpoint() for _, loop in self._loops])
        callbacks = [(callback, snapshot.frozen(callback.state_dict())) for callback in trainer.callbacks]
        others = {
            type(owner).__qualname__: owner.state_dict()
            for owner in (trainer.precision_plugin, trainer.datamodule)
            if owner is not None
        }
        then = snapshot.frozen(
            {
                "epoch": trainer.current_epoch,
                "global_step": step,
                "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
                **{name: state for name, state in others.items() if state},
            }
        )

        def write(folder: Path) -> Path:
            checkpoint = self._dump(trainer._checkpoint_connector, False)
            optimizers = zip(trainer.optimizers, checkpoint["optimizer_states"])
            checkpoint.update(then)
            checkpoint["callbacks"] = {callback.state_key: state for callback, state in callbacks if state}
            checkpoint["loops"]["fit_loop"] = self._fit_loop_state(counts, loops)
            checkpoint["state_dict"] = snapshot.as_committed(checkpoint["state_dict"])
            checkpoint["optimizer_states"] = [snapshot.optimizer_as_committed(*pair) for pair in optimizers]
            checkpoint[PLACE_KEY] = place()
            path = folder / f"step-{step}.ckpt"
            torch.save(checkpoint, path)
            return path

        return write

    def _fit_loop_state(self, counts: list[dict[str, Any]], loops: list[dict[str, Any]]) -> dict[str, Any]:
        counts_of = dict(zip(map(id, self._all_counters), counts))

        def plain(counter: Any) -> dict[str, Any]:
            return {name: plain(each) if _is_a_counter(each) else each for name, each in counts_of[id(counter)].items()}

        states = {f"{prefix}state_dict": state for (prefix, _), state in zip(self._loops, loops)}
        return {**states, **{key: plain(counter) for key, counter in self._counters.items()}}


def _loops_in(loop: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, loop
    for name, value in vars(loop).items():
        if "_Loop" in _class_names(value):
            yield from _loops_in(value, f"{prefix}{name}.")


def _is_a_counter(value: Any) -> bool:
    return "_BaseProgress" in _class_names(value)


def _counters_in(counter: Any) -> Iterator[Any]:
    yield counter
    for value in filter(_is_a_counter, vars(counter).values()):
        yield from _counters_in(value)
