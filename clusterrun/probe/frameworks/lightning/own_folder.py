"""The checkpoints that all ranks write together, in the folder of the program's `ModelCheckpoint`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable


def save(trainer: Any, displaced_by: Callable[[str], list[str]]) -> None:
    own = trainer.checkpoint_callback
    folder = getattr(own, "dirpath", None) or trainer.default_root_dir
    last = None
    if getattr(own, "save_last", None):  # then the program may resume from "last"
        # ModelCheckpoint writes beside a `last.ckpt` that it doesn't know for its own, and leaves that one for good.
        last = own.last_model_path = own.last_model_path or _name_for_last(trainer, own)
    path = f"{folder}/epoch-{trainer.current_epoch}-step-{trainer.global_step}-clusterrun.ckpt"
    trainer.save_checkpoint(path)
    if last:
        if trainer.is_global_zero and Path(last).is_symlink():
            Path(last).unlink()
        trainer.save_checkpoint(last)
    for old in displaced_by(path):
        trainer.strategy.remove_checkpoint(old)


def _name_for_last(trainer: Any, own: Any) -> str:
    """The name that ModelCheckpoint would choose, so that another run's `last.ckpt` is not written over."""
    values = own._monitor_candidates(trainer)
    path: str = own.format_checkpoint_name(values, own.CHECKPOINT_NAME_LAST)
    version = own.STARTING_VERSION
    while getattr(own, "_enable_version_counter", True) and own.file_exists(path, trainer):
        path = own.format_checkpoint_name(values, own.CHECKPOINT_NAME_LAST, ver=version)
        version += 1
    return path


def carry_over_the_best(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """ModelCheckpoint forgets its best models when its folder changes, as it does at each start under most loggers."""
    for callback in trainer.checkpoint_callbacks:
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        if "dirpath" not in state:
            continue
        if state["dirpath"] != callback.dirpath:
            state.update(dirpath=callback.dirpath, last_model_path="")
        elif getattr(callback, "save_last", None) and not state.get("last_model_path"):
            # Its first `last.ckpt` was written just after this checkpoint.
            last = Path(callback.dirpath, callback.CHECKPOINT_NAME_LAST + callback.FILE_EXTENSION)
            state["last_model_path"] = str(last) if last.exists() and state.get("best_model_path") else ""
