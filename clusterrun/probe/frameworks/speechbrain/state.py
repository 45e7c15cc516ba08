"""A Brain's state at a committed step, and how one rank writes it as a SpeechBrain checkpoint."""

from __future__ import annotations

import functools
import inspect
import json
import types
from pathlib import Path
from typing import Any, Callable

import torch
from speechbrain import core
from speechbrain.utils import checkpoints

from ..saving.snapshot import Snapshot, Weights

# SpeechBrain lists a checkpoint from its first file on. One that has our mark is whole only once it has our file.
MARK = "clusterrun"
PLACE_FILE = "clusterrun.json"

Place = Callable[[], "dict[str, Any]"]


def is_whole(checkpoint: Any) -> bool:
    return bool(checkpoint.meta) and (MARK not in checkpoint.meta or (checkpoint.path / PLACE_FILE).exists())


def write_place(folder: Path, place: dict[str, Any]) -> None:
    partial = folder / f"{PLACE_FILE}.partial"
    partial.write_text(json.dumps(place), encoding="utf-8")
    partial.replace(folder / PLACE_FILE)


def read_place(folder: Path) -> dict[str, Any]:
    """Empty for a checkpoint that SpeechBrain wrote by itself."""
    path = folder / PLACE_FILE
    return json.loads(path.read_bytes()) if path.exists() else {}


def what_is_not_saved(brain: Any, epoch_counter: Any) -> str:
    """Why the recipe's checkpoints would not bring it back to a step. Empty if they would."""
    if brain.checkpointer is None:
        return "this Brain has no checkpointer"
    saved = list(brain.checkpointer.recoverables.values())
    if not any(each is epoch_counter for each in saved):
        return "the recipe's checkpointer doesn't hold its epoch counter"
    held = {id(parameter) for each in saved if isinstance(each, torch.nn.Module) for parameter in each.parameters()}
    optimizers = [each for each in saved if isinstance(each, torch.optim.Optimizer)]
    trained = [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]
    # One that no step has touched yet may never be: recipes hand the optimizer layers that they don't use.
    if not optimizers or not any(id(parameter) in held for parameter in trained):
        return "the recipe's checkpointer doesn't hold its model and its optimizer"
    return ""


class BrainState:
    def __init__(self, brain: Any, place: Callable[[bool], tuple[int, Place]]) -> None:
        """`place` gives the batches that are done in this epoch, and a function for what goes into our own file."""
        self._brain = brain
        self._place = place

    def weights(self) -> Weights:
        saved = self._brain.checkpointer.recoverables.values()
        modules = [each for each in saved if isinstance(each, torch.nn.Module)]
        return Weights(modules, [each for each in saved if isinstance(each, torch.optim.Optimizer)])

    def writer(self, snapshot: Snapshot, *, step_just_ended: bool) -> Callable[[Path], Path]:
        checkpointer = self._brain.checkpointer
        done, place = self._place(step_just_ended)
        frozen = {name: self._frozen(snapshot, name, each, done) for name, each in checkpointer.recoverables.items()}

        def write(parent: Path) -> Path:
            folder = parent / f"{checkpoints.CKPT_PREFIX}+clusterrun"
            folder.mkdir()
            for name, each in frozen.items():
                self._save_hook(name, each)(each, folder / f"{name}{checkpoints.PARAMFILE_EXT}")
            meta = {core.INTRA_EPOCH_CKPT_FLAG: True, MARK: True}
            checkpointer._save_checkpoint_metafile(folder / checkpoints.METAFNAME, meta, False)
            write_place(folder, place())
            return folder

        return write

    def _frozen(self, snapshot: Snapshot, name: str, saved: Any, done: int) -> Any:
        """A stand-in, for which the save hook writes what it would have written at the commit."""
        if saved is self._brain:
            twin = object.__new__(type(saved))
            vars(twin).update(vars(saved), step=done)
        elif isinstance(saved, torch.optim.Optimizer):
            twin = _with_state(saved, lambda state: snapshot.optimizer_as_committed(saved, state))
        elif isinstance(saved, torch.nn.Module) and self._save_hook(name, saved).__name__.startswith("torch_save"):
            twin = _with_state(saved, snapshot.as_committed)
        elif isinstance(saved, torch.utils.data.DataLoader):
            twin = object.__new__(type(saved))
            vars(twin).update(vars(saved), _speechbrain_iterator=types.SimpleNamespace(_num_yielded=done))
        else:
            twin = snapshot.frozen_object(saved)
            if type(saved).__name__ == "LoopedLoader":  # it has counted the batch that is under way
                twin.total_steps += done - twin.step
                twin.step = done
        return twin

    def _save_hook(self, name: str, saved: Any) -> Callable[[Any, Path], None]:
        """Without the wrapper that keeps it to rank 0, and has the other ranks wait."""
        custom = self._brain.checkpointer.custom_save_hooks.get(name)
        return _unwrapped(custom or checkpoints.get_default_hook(saved, checkpoints.DEFAULT_SAVE_HOOKS))


@functools.lru_cache(maxsize=64)
def _unwrapped(hook: Callable[[Any, Path], None]) -> Callable[[Any, Path], None]:
    return inspect.unwrap(hook)  # type: ignore[no-any-return]


def _with_state(saved: Any, as_committed: Callable[[Any], Any]) -> Any:
    twin = object.__new__(type(saved))
    vars(twin).update(vars(saved), state_dict=lambda *args, **kwargs: as_committed(saved.state_dict(*args, **kwargs)))
    return twin
