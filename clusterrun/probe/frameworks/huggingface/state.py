"""A Trainer's state at a committed step, and how one rank writes it as a checkpoint of the Trainer's."""

from __future__ import annotations

import copy
import json
import types
from pathlib import Path
from typing import Any, Callable

from ..saving.snapshot import Snapshot, Weights, is_sharded

PLACE_FILE = "clusterrun.json"

_WEIGHTS = (".safetensors", "model.bin", ".index.json")


def shards(trainer: Any) -> bool:
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return True
    return is_sharded(trainer.model, [trainer.optimizer])


def write_place(folder: Path, place: dict[str, Any]) -> None:
    (folder / PLACE_FILE).write_text(json.dumps(place), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Empty where there is no such file, or only half of one."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


class TrainerState:
    def __init__(self, trainer: Any, place: Callable[[bool], Callable[[], dict[str, Any]]]) -> None:
        self._trainer = trainer
        self._place = place

    def weights(self) -> Weights:
        return Weights([self._trainer.model], [self._trainer.optimizer])

    def writer(self, snapshot: Snapshot, *, step_just_ended: bool) -> Callable[[Path], Path]:
        trainer = self._trainer
        place = self._place(step_just_ended)
        state = _twin(trainer.state)
        logged = len(state.log_history)
        scheduler = snapshot.frozen(trainer.lr_scheduler.state_dict())
        scaler = trainer.accelerator.scaler and snapshot.frozen_object(trainer.accelerator.scaler)

        def write(parent: Path) -> Path:
            """The Trainer's own save, on a twin that is rank 0, and holds the committed step."""
            twin = _twin(trainer)
            twin.args = _as_rank_0(trainer.args)
            twin.state = copy.deepcopy(state)
            del twin.state.log_history[logged:]
            optimizer = snapshot.optimizer_as_committed(trainer.optimizer, trainer.optimizer.state_dict())
            twin.optimizer = types.SimpleNamespace(state_dict=lambda: optimizer)
            twin.lr_scheduler = types.SimpleNamespace(state_dict=lambda: scheduler)
            twin.accelerator = _twin(trainer.accelerator, scaler=scaler)
            twin.store_flos = lambda: None  # a collective, for a figure in the logs
            twin._save_rng_state = lambda folder: None  # ours goes into the place, for all ranks
            twin._get_output_dir = lambda trial: str(parent)

            def save_model(output_dir: str, state_dict: Any = None) -> None:
                type(trainer)._save(twin, output_dir, snapshot.as_committed(state_dict or trainer.model.state_dict()))

            twin._save = save_model
            type(trainer)._save_checkpoint(twin, trainer.model_wrapped, None)
            folder = parent / f"checkpoint-{state.global_step}"
            if not [path for path in folder.iterdir() if path.name.endswith(_WEIGHTS)]:
                raise RuntimeError("the model's own way of saving wrote no weights on this rank")
            twin.state.best_model_checkpoint = state.best_model_checkpoint  # or it might name this passing folder
            twin.state.save_to_json(str(folder / "trainer_state.json"))
            write_place(folder, place())
            return folder

        return write


def _twin(original: Any, **changes: Any) -> Any:
    """Not `copy.copy`, which would call the object's own ways of pickling."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


def _as_rank_0(arguments: Any) -> Any:
    ranks = _twin(arguments.distributed_state, process_index=0, local_process_index=0)
    return _twin(arguments, distributed_state=ranks, push_to_hub=False, save_only_model=False)
