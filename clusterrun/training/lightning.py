"""Lightning. Add `Callback()` to the Trainer's callbacks."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from clusterrun.probe import program
from clusterrun.training.frameworks.integration import AfterStep, Integration, tell_once
from clusterrun.training.frameworks.rest_of_epoch import RecordedBatches, fixed_batch_size

_KEY = "clusterrun"
# Sorts among ModelCheckpoint's default names, just before the one of the same step.
_NAME = "epoch={epoch}-step={step}-clusterrun.ckpt"


class Callback(pl.Callback):  # type: ignore[misc]
    """Saves when the job asks, and resumes at the same sample. Outside a run, it does nothing."""

    def __init__(self) -> None:
        self._active = program.supervised()
        self._integration = Integration()
        self._accumulates = False
        self._batches: RecordedBatches | None = None
        self._loaded: dict[str, Any] = {}
        self._phases: list[contextlib.AbstractContextManager[None]] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not self._active or stage != "fit":
            return
        # Last, so that the others have seen the step's end before we save and stop.
        trainer.callbacks = [*(callback for callback in trainer.callbacks if callback is not self), self]
        scheduled = any(isinstance(callback, GradientAccumulationScheduler) for callback in trainer.callbacks)
        self._accumulates = pl_module.automatic_optimization and not scheduled
        if self._accumulates:
            trainer.accumulate_grad_batches = self._integration.accumulation(trainer.accumulate_grad_batches)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._active:
            return
        # This displaces Lightning's handler for SIGTERM, which starts a collective wherever the rank happens to be.
        self._integration.begin(trainer.global_step, trainer.estimated_stepping_batches, accumulates=self._accumulates)
        trainer.save_checkpoint = program.phase("saving")(trainer.save_checkpoint)
        self._record_batches(trainer)
        self._integration.check_batch_size(fixed_batch_size(trainer.train_dataloader))
        if trainer.fit_loop.restarting and trainer.fit_loop.epoch_loop.batch_progress.current.processed:
            self._resume(trainer)
        self._loaded = {}

    def _resume(self, trainer: pl.Trainer) -> None:
        """Go on with the samples that the checkpoint had left. Lightning alone would start the loader over."""
        if self._batches is None or not self._loaded.get("rest"):
            if not hasattr(trainer.train_dataloader, "load_state_dict"):
                tell_once("Lightning can't find its place in this loader: this epoch may repeat and skip data.")
            return
        rest = self._batches.load(self._loaded["rest"])
        done = trainer.num_training_batches - len(rest)
        if done < 0:
            tell_once("At this batch size the rest of the epoch is longer than a whole one, so its data starts over.")
        elif rest:
            self._batches.go_on(done, rest)
        progress = trainer.fit_loop.epoch_loop.batch_progress
        progress.current.increment_by(max(0, done) - progress.current.processed)
        if rest:
            iter(trainer.fit_loop._data_fetcher)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._active:
            self._record_batches(trainer)

    def _record_batches(self, trainer: pl.Trainer) -> None:
        """Record the batches of the present loader.

        Lightning has started it already, on resuming with the first epoch's order, so a new one is started again.
        """
        loader = trainer.train_dataloader
        before = self._batches
        self._batches = RecordedBatches.install(loader, self._integration.settings.batch_size)
        if self._batches is not None and self._batches is not before:
            for sampler in loader.sampler, getattr(self._batches, "sampler", ()):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(trainer.current_epoch)
            iter(trainer.fit_loop._data_fetcher)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        program.inside_step(True)

    def on_after_backward(self, *_: Any) -> None:
        program.inside_step(False)  # the probe sees the optimizer itself, and other callbacks may take their time

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, *_: Any) -> None:
        program.inside_step(False)
        if not self._active or trainer.fit_loop._should_accumulate():
            return
        step = trainer.global_step
        loss = outputs.get("loss") if isinstance(outputs, dict) else None  # anything, under manual optimization
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            program.log({"loss": float(loss) * trainer.accumulate_grad_batches})  # Lightning divided it
        if trainer.is_last_batch and trainer.num_training_batches > trainer.accumulate_grad_batches:
            program.beat(step)  # resumed from here, Lightning would leave out the epoch's validation and its end
            return
        after_step = self._integration.step_ended(step)
        if after_step is not AfterStep.NOTHING:
            self._integration.save(step, lambda: self._save(trainer))
        if after_step is AfterStep.SAVE_AND_STOP:
            self._integration.stop(step)

    def _save(self, trainer: pl.Trainer) -> None:
        own = trainer.checkpoint_callback
        folder = getattr(own, "dirpath", None) or trainer.default_root_dir
        trainer.save_checkpoint(f"{folder}/{_NAME.format(epoch=trainer.current_epoch, step=trainer.global_step)}")
        if getattr(own, "save_last", None):  # then the program may resume from "last"
            last = own.last_model_path or f"{folder}/{own.CHECKPOINT_NAME_LAST}{own.FILE_EXTENSION}"
            if trainer.is_global_zero and Path(last).is_symlink():
                Path(last).unlink()
            trainer.save_checkpoint(last)
        ours = sorted(Path(folder).glob(_NAME.format(epoch="*", step="*")), key=_step_of)
        for path in ours[: -self._integration.settings.keep]:
            trainer.strategy.remove_checkpoint(path)

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Add the rest of the epoch. This serves ModelCheckpoint's saves too, which may fall between micro-batches."""
        if self._batches is None:
            return
        done = trainer.fit_loop.epoch_loop.batch_progress.current.processed
        length = trainer.num_training_batches
        stepped = done if done == length else done - done % trainer.accumulate_grad_batches
        checkpoint[_KEY] = {"rest": self._batches.dump(stepped, length)}

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_KEY, {})

    def on_train_end(self, trainer: pl.Trainer, *_: Any) -> None:
        vars(trainer).pop("save_checkpoint", None)
        self._batches = None  # a later save may come from one rank alone
        self._integration.end()

    def on_exception(self, trainer: pl.Trainer, *_: Any) -> None:
        self.on_train_end(trainer)
        while self._phases:
            self._leave_phase()

    def on_validation_start(self, *_: Any) -> None:
        self._enter_phase("validation")

    def on_test_start(self, *_: Any) -> None:
        self._enter_phase("test")

    def on_predict_start(self, *_: Any) -> None:
        self._enter_phase("prediction")

    def _enter_phase(self, name: str) -> None:
        self._phases.append(program.phase(name))
        self._phases[-1].__enter__()

    def _leave_phase(self, *_: Any) -> None:
        self._phases.pop().__exit__(None, None, None)

    on_validation_end = on_test_end = on_predict_end = _leave_phase


def _step_of(path: Path) -> int:
    return int(path.name.split("step=")[1].split("-")[0])
