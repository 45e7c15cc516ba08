"""Follows a Lightning Trainer through `fit`, `validate`, `test` and `predict`."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path
from typing import Any, Callable

import torch

from ... import program
from .. import empty_epoch
from ..attaching import is_automatic, say_stands_aside, was_asked
from ..integration import Integration
from ..patches import Patches, UnknownHooks, require, wrap_for_good
from ..ranks import Ranks
from ..rest_of_epoch import RecordedBatches
from ..saving.describing import describe
from ..voting import AfterStep
from . import cutting, own_folder, resuming, state
from .plateau import Plateaus

_HOOKS = (
    *("_checkpoint_connector._restore_modules_and_callbacks", "_checkpoint_connector.restore_callbacks"),
    *("_checkpoint_connector.dump_checkpoint", "_logger_connector.on_batch_start", "precision_plugin.convert_input"),
    *("fit_loop._combined_loader", "fit_loop._data_fetcher", "fit_loop._load_combined_loader_states"),
    *("fit_loop.on_run_start", "fit_loop.on_advance_start", "fit_loop.on_advance_end", "fit_loop._should_accumulate"),
    *("fit_loop.epoch_loop.advance", "fit_loop.epoch_loop.val_loop._evaluation_step"),
    *("fit_loop.epoch_loop.automatic_optimization._make_closure", "fit_loop.epoch_loop.manual_optimization.run"),
    *("fit_loop.epoch_loop._num_ready_batches_reached", "_logger_connector._callback_metrics"),
)
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}  # they train for a while, and then take it all back
_PHASES = {"validate": "validation", "test": "test", "predict": "prediction"}
_LAST_CUTTER = "_clusterrun_cutter"


def install(module: str) -> None:
    """`_run` rather than `fit`, since it is what runs on each rank where Lightning spawns them."""
    wrap_for_good(sys.modules[module].Trainer, "_run", _run)


def _run(run: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not program.supervised():
        return run(trainer, *args, **kwargs)
    task = getattr(trainer.state.fn, "value", "")
    if task in _PHASES:
        if not (is_automatic() or any(map(was_asked, trainer.callbacks))):
            return run(trainer, *args, **kwargs)
        with Patches() as patches, program.phase(_PHASES[task]):
            if task != "predict" and hasattr(trainer, _LAST_CUTTER):
                cutting.cut_evaluation(getattr(trainer, f"{task}_loop"), getattr(trainer, _LAST_CUTTER), patches)
            return run(trainer, *args, **kwargs)

    attachment: _Attachment | None = None

    def attach_before(set_up: Callable[[], None]) -> None:
        """By now the module has added its own callbacks. The process group is there once this has returned."""
        nonlocal attachment
        set_up()
        attachment = attachment or _attach(trainer)

    with Patches() as patches:
        patches.wrap(trainer.strategy, "setup_environment", attach_before)
        try:
            result = run(trainer, *args, **kwargs)
        except BaseException as error:
            if attachment:
                attachment.integration.end(error)
            raise
    if attachment:
        attachment.finish()
    return result


def _attach(trainer: Any) -> _Attachment | None:
    asked = any(map(was_asked, trainer.callbacks))
    has_an_older_callback = any(type(each).__module__ == "clusterrun.training.lightning" for each in trainer.callbacks)
    if (not asked and (has_an_older_callback or not is_automatic())) or trainer.fast_dev_run:
        return None
    try:
        require(trainer, *_HOOKS)
        if any(cls.__name__ in _TUNERS for each in trainer.callbacks for cls in type(each).__mro__):
            program.note("A fit with Lightning's learning rate finder or batch size finder is left alone.")
            return None
        return _Attachment(trainer, asked)
    except Exception as error:
        say_stands_aside("Lightning", str(error) if isinstance(error, UnknownHooks) else repr(error))
        return None


class _Attachment:
    def __init__(self, trainer: Any, asked: bool) -> None:
        self._trainer = trainer
        self.integration = Integration("Lightning", Ranks.of(trainer.world_size), asked=asked)
        self._in_parts = cutting.BatchInParts(trainer, self.integration)
        self._plateaus = Plateaus(trainer)
        self._loader: Any = None
        self._batches: RecordedBatches | None = None
        self._loader_is_new = True
        self._is_planned = False
        self._from_this_run = False
        self._resumption: resuming.Resumption | None = None
        self._shared_epoch = -1
        self._has_only_resumed = False  # and has fetched no training batch yet
        self._fetching = False  # the next batch whose precision is converted is a training batch
        self._moment: str | None = None  # of the save that is under way
        self._is_resumable = False  # the checkpoint that was dumped last
        self._model_checkpoints_path = ""  # the last that one of them has saved to
        self._loss: Any = None
        self._wrap()

    def _wrap(self) -> None:
        trainer = self._trainer
        patches = self.integration.patches
        connector = trainer._checkpoint_connector
        fit_loop = trainer.fit_loop
        loop = fit_loop.epoch_loop
        patches.wrap(connector, "_restore_modules_and_callbacks", self._restore)
        patches.wrap(connector, "restore_callbacks", self._before_callbacks_load)
        patches.wrap(connector, "dump_checkpoint", self._dump)
        patches.wrap(trainer, "save_checkpoint", self._save)
        for kind in {type(each) for each in trainer.checkpoint_callbacks if hasattr(each, "_save_checkpoint")}:
            patches.wrap(
                kind, "_save_checkpoint", self._model_checkpoint_saves
            )  # on the class, as callbacks get pickled
        patches.wrap(fit_loop, "_load_combined_loader_states", self._before_the_loader_starts)
        patches.wrap(fit_loop, "run", self._train)
        patches.wrap(fit_loop, "on_run_start", self._begin)
        patches.wrap(fit_loop, "on_advance_start", self._begin_epoch)
        patches.wrap(fit_loop, "on_advance_end", self._end_epoch)
        patches.wrap(loop, "advance", self._advance)
        patches.wrap(trainer.precision_plugin, "convert_input", self._batch_fetched)
        patches.wrap(trainer._logger_connector, "on_batch_start", self._in_parts.before_hooks)
        patches.wrap(loop.automatic_optimization, "_make_closure", self._in_parts.make_closure)
        patches.wrap(loop.automatic_optimization, "run", self._optimise)
        patches.wrap(loop.manual_optimization, "run", self._optimise)
        patches.wrap(loop.val_loop, "run", self._validate)
        cutting.cut_evaluation(loop.val_loop, self.integration.cutter, patches)
        fetchers = sys.modules[type(fit_loop).__module__.replace("fit_loop", "fetchers")]
        patches.wrap(fetchers._DataFetcher, "__iter__", self._start_loader)

    def finish(self) -> None:
        metrics = self._trainer.callback_metrics
        if self._from_this_run and self.integration.ended_before:  # resumed at its end, it has logged nothing
            for name, value in self.integration.ended_before.metrics.items():
                metrics.setdefault(name, torch.tensor(value))
        numbers = {
            name: float(value) for name, value in metrics.items() if torch.is_tensor(value) and value.numel() == 1
        }
        self.integration.end(None, numbers)
        if self.integration.cutter.cuts:
            setattr(self._trainer, _LAST_CUTTER, self.integration.cutter)

    # Resuming

    def _restore(self, restore: Callable[..., None], given: Any = None, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        module = trainer.lightning_module
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        settings = [module.hparams, module, trainer.datamodule or trainer.fit_loop._data_source.instance]
        integration = self.integration
        saved = integration.find_checkpoint(lambda: describe(module, module, folder, settings, integration.ranks))
        self._from_this_run = bool(saved and (str(given) == saved.path or resuming.is_older(given, saved)))
        if not (saved and self._from_this_run):
            return restore(given, *args, **kwargs)
        # A program that never resumes may keep any object among its hyperparameters. This file is the run's own.
        trusting = {"weights_only": False} if "weights_only" in inspect.signature(restore).parameters else {}
        return restore(saved.path, **trusting)

    def _before_callbacks_load(self, restore_callbacks: Callable[[], None]) -> None:
        checkpoint = self._trainer._checkpoint_connector._loaded_checkpoint
        if checkpoint:
            with self.integration.guarded():
                place = checkpoint.get(state.PLACE_KEY, {})
                self.integration.loaded(place)
                self._resumption = resuming.Resumption(self._trainer, self.integration, place)
                if self._from_this_run:
                    own_folder.carry_over_the_best(self._trainer, checkpoint)
        restore_callbacks()

    # The loader

    def _before_the_loader_starts(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._loader_is_new = True

    def _start_loader(self, start: Callable[[Any], Any], fetcher: Any) -> Any:
        """Only while Lightning starts the loader is it changed: whoever else reads it gets whole batches."""
        if fetcher is not self._trainer.fit_loop._data_fetcher:
            return start(fetcher)
        with Patches() as patches:
            with self.integration.guarded():
                if self._loader_is_new:
                    self._take_up(self._trainer.fit_loop._combined_loader.flattened)
                if self._batches is not None:
                    patches.set(self._loader, "batch_sampler", self._batches)
                self.integration.cutter.cut(self._loader, patches)
            return start(fetcher)

    def _take_up(self, loaders: list[Any]) -> None:
        trainer = self._trainer
        integration = self.integration
        cutter = integration.cutter
        self._loader_is_new = False
        if self._loader is loaders[0] and len(loaders) == 1:
            return  # its persistent workers may still hold our recorder
        self._loader = loaders[0]
        cutter.obstacle = cutting.obstacle(trainer, loaders, cutter.can_cut)
        if not self._is_planned:
            self._is_planned = True
            scheduled = any(type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks)
            accumulates = trainer.lightning_module.automatic_optimization and not scheduled
            own = trainer.accumulate_grad_batches
            accumulation = integration.plan_batches(own, self._loader, accumulates=accumulates)
            integration.patches.set(trainer, "accumulate_grad_batches", accumulation)  # a later fit would grow it again
            cutter.look_at(trainer.lightning_module)
        self._batches = integration.recorder_for(self._loader) if len(loaders) == 1 else None

    # The loops

    def _train(self, run: Callable[[], None]) -> None:
        self.integration.step = self._trainer.global_step
        if self._resumption:
            self._has_only_resumed = True
            ended_before = self.integration.ended_before if self._from_this_run else None
            self._resumption.before_the_loop(ended_before, self._plateaus)
        run()
        if self._has_only_resumed and self._from_this_run:
            resuming.take_the_average(self._trainer)

    def _begin(self, on_run_start: Callable[[], None]) -> None:
        trainer = self._trainer
        on_run_start()
        obstacle = ""
        trainer_state = None
        with self.integration.guarded():
            if self._resumption:
                self._resumption.find_the_place(self._batches)
            obstacle = state.why_no_rank_saves_alone(trainer)
            trainer_state = state.TrainerState(trainer, self._place_between_batches)
        last_step = trainer.estimated_stepping_batches if trainer.max_epochs != -1 or trainer.max_steps != -1 else None
        # This displaces Lightning's handler for SIGTERM, which starts a collective wherever the rank happens to be.
        self.integration.begin(trainer.global_step, last_step, trainer_state, obstacle)

    def _begin_epoch(self, on_advance_start: Callable[[], None]) -> None:
        if self._resumption:
            self._resumption.before_the_epoch(on_advance_start)
        else:
            on_advance_start()

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        trainer = self._trainer
        ranks = self.integration.ranks
        self.integration.restore_randomness()  # of a checkpoint at the validation's end, before the next epoch is drawn
        self._between_steps()
        with Patches() as patches:
            if self._has_only_resumed:
                for owner in [trainer.lightning_module, *trainer.callbacks]:
                    empty_epoch.forgive(owner, "on_train_epoch_end", patches, ranks)
                empty_epoch.forgive(trainer.fit_loop.epoch_loop, "update_lr_schedulers", patches, ranks)
            on_advance_end()

    def _between_steps(self) -> None:
        if self._batches is not None:  # any other loader may have saved state, which is a batch ahead by the next step
            self.integration.between_steps()

    def _validate(self, run: Callable[[], Any]) -> Any:
        if not self._trainer.sanity_checking:
            self.integration.restore_randomness()
            self._between_steps()
        with program.phase("validation"):
            return run()

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        integration = self.integration
        resumption = self._resumption
        self._resumption = None
        if resumption and not resumption.first_batch(fetcher):
            return
        counts = trainer.fit_loop.epoch_loop.batch_progress.current
        done_before = counts.completed
        self._fetching = True
        try:
            advance(fetcher)
        finally:
            self._fetching = False
        if counts.completed == done_before or trainer.fit_loop._should_accumulate():
            return
        if integration.watch.was_given_up(self._in_parts.passes):
            return
        if isinstance(self._loss, torch.Tensor) and self._loss.numel() == 1:
            integration.log_loss(self._loss, trainer.accumulate_grad_batches)  # Lightning divided it
        # Under manual optimization, a program may gather gradients over several batches.
        is_whole = trainer.lightning_module.automatic_optimization or integration.watch.optimizer_stepped
        after_step = integration.step_ended(trainer.global_step, is_whole=is_whole)
        if after_step is not AfterStep.NOTHING:
            self._moment = resuming.STEP_ENDED
            own_folder.save(trainer, integration.displaced_by)
            self._moment = None
        if after_step is AfterStep.SAVE_AND_STOP:
            integration.stop()

    def _batch_fetched(self, convert_input: Callable[[Any], Any], batch: Any) -> Any:
        if not self._fetching:
            return convert_input(batch)
        self._fetching = self._has_only_resumed = False
        trainer = self._trainer
        if self._batches is not None and self._shared_epoch != trainer.current_epoch:
            self._shared_epoch = trainer.current_epoch
            self._batches.share()
        done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        if done % trainer.accumulate_grad_batches == 0:
            self.integration.step_begins()
        listed = self._batches.batches if self._batches is not None else []
        return convert_input(self._in_parts.take(batch, len(listed[done]) if done < len(listed) else 0))

    def _optimise(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        program.inside_step(True)
        try:
            outputs = run(*args, **kwargs)
        finally:
            program.inside_step(False)  # callbacks may take their time over the batch's end
        self._loss = outputs.get("loss") if isinstance(outputs, dict) else None  # anything, under manual optimization
        return outputs

    # Saving

    def _place_between_batches(self, step_just_ended: bool) -> Callable[[], dict[str, Any]]:
        moment = resuming.STEP_ENDED if step_just_ended else resuming.STEP_BEGINS
        return self._place(moment, in_every_step=step_just_ended)

    def _place(self, moment: str | None, *, in_every_step: bool = False) -> Callable[[], dict[str, Any]]:
        """A save with no moment may fall between the batches of one step."""
        trainer = self._trainer
        integration = self.integration
        done = trainer.fit_loop.epoch_loop.batch_progress.current.processed
        length = trainer.num_training_batches
        stepped = done if done == length or moment else done - done % trainer.accumulate_grad_batches
        epoch = self._batches.epoch if self._batches is not None else None
        shared = integration.place(after_fetch=moment == resuming.STEP_BEGINS)
        plateaus = self._plateaus.place(in_every_step=in_every_step)

        def place() -> dict[str, Any]:
            end = length if length < float("inf") else None
            in_the_epoch = epoch.place(stepped, integration.ranks.rank, end) if epoch else {}
            return {**shared(), "moment": moment, **in_the_epoch, **plateaus}

        return place

    def _dump(self, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = dump(*args, **kwargs)
        self._is_resumable = "optimizer_states" in checkpoint
        if self._is_resumable:
            with self.integration.guarded():
                checkpoint[state.PLACE_KEY] = self._place(self._moment or resuming.moment_in_a_hook(self._trainer))()
        return checkpoint

    def _model_checkpoint_saves(self, save: Callable[..., None], callback: Any, trainer: Any, filepath: Any) -> None:
        self._model_checkpoints_path = str(filepath)
        save(callback, trainer, filepath)

    def _save(self, save_checkpoint: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        def write() -> Path | None:
            save_checkpoint(filepath, *args, **kwargs)
            # Any other save may be an export, with averaged weights swapped in.
            is_for_resuming = self._moment is not None or str(filepath) == self._model_checkpoints_path
            return Path(filepath) if self._is_resumable and is_for_resuming else None

        self.integration.save_together(self._trainer.global_step, write)
