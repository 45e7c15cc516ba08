"""The Hugging Face Trainer. Call `attach(trainer)` before `train`."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from clusterrun.probe import program
from clusterrun.training.frameworks.integration import AfterStep, Integration, tell_once

_MARK = "clusterrun-asked-for-this"  # in a checkpoint that the Trainer's own schedule would not have made


def attach(trainer: Trainer) -> None:
    """Make `trainer` save when the job asks, and take the job's accumulation. Outside a run, this does nothing."""
    if program.supervised() and not any(isinstance(c, _Callback) for c in trainer.callback_handler.callbacks):
        trainer.add_callback(_Callback(trainer))


class _Callback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._integration = Integration()
        self._after_step = AfterStep.NOTHING
        self._extra = False
        self._accumulates = not trainer.is_deepspeed_enabled  # its configuration is final by now
        if self._accumulates:
            arguments = trainer.args
            arguments.gradient_accumulation_steps = self._integration.accumulation(
                arguments.gradient_accumulation_steps
            )
        # No event tells a callback that a save or an evaluation begins, or that training has raised.
        self._train = trainer.train
        trainer.train = self._train_and_end
        self._write = trainer._save_checkpoint
        trainer._save_checkpoint = self._save
        trainer.evaluate = program.phase("evaluation")(trainer.evaluate)
        trainer.predict = program.phase("prediction")(trainer.predict)

    def _train_and_end(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._train(*args, **kwargs)
        finally:
            self._integration.end()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._integration.end()  # auto_find_batch_size begins again after an error
        self._integration.begin(state.global_step, state.max_steps, accumulates=self._accumulates)
        self._integration.check_batch_size(args.per_device_train_batch_size)
        if args.auto_find_batch_size:
            tell_once("With auto_find_batch_size, the Trainer changes the effective batch by itself, unrecorded.")
        if args.save_only_model:
            tell_once("With save_only_model, a resumed attempt starts with a fresh optimizer.")
        if args.ignore_data_skip:
            tell_once("With ignore_data_skip, a resumed attempt takes the epoch's data from its beginning.")

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        program.inside_step(True)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        program.inside_step(False)  # other callbacks may take their time over the step's end

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step = self._integration.step_ended(state.global_step)
        if self._after_step is AfterStep.SAVE and args.save_strategy == "epoch" and float(state.epoch).is_integer():
            self._after_step = AfterStep.NOTHING  # the Trainer's own save follows, and would write over ours in place
        self._extra = self._after_step is not AfterStep.NOTHING and not control.should_save
        if self._after_step is not AfterStep.NOTHING:
            control.should_save = True
        if self._after_step is AfterStep.SAVE_AND_STOP:
            control.should_evaluate = False  # it would come before the save, and there may be no time for it

    def _save(self, *args: Any, **kwargs: Any) -> None:
        def write() -> None:
            self._write(*args, **kwargs)
            self._trainer.accelerator.wait_for_everyone()

        self._integration.save(self._trainer.state.global_step, write)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        if args.should_save and folder.is_dir():
            if self._extra:
                (folder / _MARK).touch()
                self._prune(folder.parent, state.best_model_checkpoint)
            else:
                (folder / _MARK).unlink(missing_ok=True)
        self._extra = False
        if self._after_step is AfterStep.SAVE_AND_STOP:
            self._integration.stop(state.global_step)

    def _prune(self, output: Path, best: str | None) -> None:
        ours = [mark.parent for mark in output.glob(f"checkpoint-*/{_MARK}")]
        for folder in sorted(ours, key=lambda path: (len(path.name), path.name))[: -self._integration.settings.keep]:
            if not best or folder.name != Path(best).name:
                shutil.rmtree(folder, ignore_errors=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        program.log({name: float(logs[name]) for name in ("loss", "eval_loss", "learning_rate") if name in logs})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._integration.end()
