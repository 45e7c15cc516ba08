"""Follows a Hugging Face Trainer through `train`, `evaluate` and `predict`."""

from __future__ import annotations

import functools
import inspect
import sys
import time
from pathlib import Path
from typing import Any, Callable

import torch

from ... import program
from ..attaching import ASKED, is_automatic, say_stands_aside, was_asked
from ..integration import SHARDED, Integration
from ..patches import Patches, UnknownHooks, require, wrap_for_good
from ..randomness import RandomState
from ..ranks import Ranks
from ..saving.describing import describe
from ..voting import AfterStep
from . import cutting, own_folder, state

_HOOKS = (
    *("get_batch_samples", "training_step", "_maybe_log_save_evaluate", "_save_checkpoint", "_save", "store_flos"),
    *("_get_output_dir", "callback_handler.on_step_end", "accelerator.no_sync", "args.distributed_state"),
)
_OLDEST_RELEASE = (4, 57)
_ATTACHED = "_clusterrun"
_LAST_FIT = "_clusterrun_cut_evaluation"
_WARNINGS = {
    "auto_find_batch_size": "With auto_find_batch_size, the Trainer changes the effective batch by itself, unrecorded.",
    "ignore_data_skip": "With ignore_data_skip, a resumed attempt takes the epoch's data from its beginning.",
}


def install(module: str) -> None:
    trainer = sys.modules[module].Trainer
    wrap_for_good(
        trainer, "train", lambda train, self, *args, **kwargs: _train(self, train.__get__(self), *args, **kwargs)
    )
    wrap_for_good(trainer, "evaluate", functools.partial(_evaluate, "evaluation"))
    wrap_for_good(trainer, "predict", functools.partial(_evaluate, "prediction"))


def attach(trainer: Any) -> None:
    install("transformers.trainer")
    setattr(trainer, ASKED, True)


def _is_wanted(trainer: Any) -> bool:
    return program.supervised() and (is_automatic() or was_asked(trainer))


def _train(
    trainer: Any, train: Callable[..., Any], /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    has_an_older_callback = any(
        type(each).__module__ == "clusterrun.training.huggingface" for each in trainer.callback_handler.callbacks
    )
    is_a_trial = (args[0] if args else kwargs.get("trial")) is not None  # of a search, which keeps its own books
    attachment = None
    if _is_wanted(trainer) and not (has_an_older_callback or is_a_trial or hasattr(trainer, _ATTACHED)):
        try:
            require(trainer, *_HOOKS)
            _require_a_known_release(trainer)
            attachment = _Attachment(trainer)
        except Exception as error:
            say_stands_aside("the Trainer", str(error) if isinstance(error, UnknownHooks) else repr(error))
    if attachment is None:
        return train(resume_from_checkpoint, *args, **kwargs)
    return attachment.follow(lambda checkpoint: train(checkpoint, *args, **kwargs), resume_from_checkpoint)


def _require_a_known_release(trainer: Any) -> None:
    """Earlier ones have the same hooks, but after a resume in mid-epoch they lose that epoch's short last step."""
    release = sys.modules["transformers"].__version__
    if tuple(map(int, release.split(".")[:2])) < _OLDEST_RELEASE and not was_asked(trainer):
        raise UnknownHooks(f"Transformers {release} is older than {'.'.join(map(str, _OLDEST_RELEASE))}")


def _evaluate(phase: str, evaluate: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_wanted(trainer):
        return evaluate(trainer, *args, **kwargs)
    with Patches() as patches, program.phase(phase):
        cut = vars(trainer).get(_LAST_FIT)
        if cut:
            patches.set(trainer, _LAST_FIT, None)  # it calls itself for each of several data sets
            cut(patches)
        return evaluate(trainer, *args, **kwargs)


class _Attachment:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._integration = Integration("the Trainer", Ranks.of(trainer.args.world_size), asked=was_asked(trainer))
        self._in_parts = cutting.BatchInParts(trainer, self._integration)
        self._is_planned = False
        self._from_this_run = False
        self._loaded: dict[str, Any] = {}  # the place in the checkpoint
        self._epoch_random_state: RandomState | None = None
        self._epoch = 0  # at whose beginning that was taken
        self._after_step = AfterStep.NOTHING
        self._extra = False  # the coming save is one that only the job asked for
        self._still_due: dict[str, bool] = {}  # of the last step: what a checkpoint taken now would leave undone

    def follow(self, train: Callable[[Any], Any], given: Any) -> Any:
        trainer = self._trainer
        integration = self._integration
        patches = integration.patches
        events = trainer.callback_handler
        patches.set(trainer, _ATTACHED, True)
        patches.wrap(trainer, "get_train_dataloader", self._make_loader)
        patches.wrap(trainer, "get_batch_samples", self._fetch)
        patches.wrap(trainer, "training_step", self._training_step)
        patches.wrap(trainer, "_save_checkpoint", self._save)
        for event in "train_begin", "epoch_begin", "step_begin", "step_end", "evaluate", "epoch_end", "save", "log":
            patches.wrap(events, f"on_{event}", getattr(self, f"_on_{event}"))
        try:
            result = train(self._checkpoint_to_resume(given))
        except BaseException as error:
            integration.end(error)
            raise
        integration.end(None)
        return result

    # Resuming

    def _checkpoint_to_resume(self, given: Any) -> Any:
        trainer = self._trainer
        arguments = trainer.args
        integration = self._integration
        settings = [trainer.train_dataset, arguments.learning_rate, arguments.weight_decay, arguments.seed]
        saved = integration.find_checkpoint(
            lambda: describe(trainer.model, trainer.model, arguments.output_dir, settings, integration.ranks)
        )
        folder = given
        with integration.guarded():
            if given is True:
                folder = sys.modules["transformers.trainer_utils"].get_last_checkpoint(arguments.output_dir)
            given_step = state.read_json(Path(folder) / "trainer_state.json").get("global_step", 0) if folder else 0
            if saved and given_step <= saved.step:
                self._from_this_run = True
                given = folder = saved.path
            self._loaded = state.read_json(Path(folder) / state.PLACE_FILE) if folder else {}
            integration.loaded(self._loaded)
        return given

    def _on_train_begin(
        self, tell_callbacks: Callable[..., Any], arguments: Any, trainer_state: Any, control: Any
    ) -> Any:
        trainer = self._trainer
        integration = self._integration
        if self._from_this_run:
            with integration.guarded():
                self._restore_callbacks(trainer_state)
        trainer.control = tell_callbacks(arguments, trainer_state, control)
        for option, warning in _WARNINGS.items():
            if getattr(arguments, option) and (integration.asked or trainer_state.global_step or "auto" in option):
                integration.ranks.tell(warning)
        obstacle = SHARDED if state.shards(trainer) else ""
        committed = state.TrainerState(trainer, self._place_between_steps)
        integration.begin(trainer_state.global_step, trainer_state.max_steps, committed, obstacle)
        due = self._loaded.pop("due", None)
        if due:
            self._finish_the_loaded_step(due)
        return trainer.control

    def _restore_callbacks(self, trainer_state: Any) -> None:
        """Such as early stopping's count, which the Trainer saves, and by default doesn't load."""
        for callback in self._trainer.callback_handler.callbacks:
            saved = trainer_state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))

    def _finish_the_loaded_step(self, due: dict[str, bool]) -> None:
        """The Trainer would go straight on to the next step, and leave out an evaluation or a save that was due."""
        trainer = self._trainer
        self._integration.restore_randomness()
        self._still_due = due
        trainer.control.should_evaluate = due["evaluate"]
        trainer.control.should_save = due["save"]
        self._evaluate_and_save()
        if due["epoch_end"]:
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._evaluate_and_save()

    def _evaluate_and_save(self) -> None:
        trainer = self._trainer
        trainer.control.should_log = False  # the losses since the last log are gone
        known = {
            "tr_loss": torch.zeros((), device=trainer.args.device),
            "model": trainer.model_wrapped,
            "epoch": int(trainer.state.epoch),
            "start_time": time.time(),
        }
        names = inspect.signature(trainer._maybe_log_save_evaluate).parameters
        trainer._maybe_log_save_evaluate(**{name: known.get(name) for name in names})

    # Batches

    def _make_loader(self, get_train_dataloader: Callable[[], Any]) -> Any:
        loader = get_train_dataloader()
        if self._is_planned:  # the program wants one for itself
            return loader
        self._is_planned = True
        trainer = self._trainer
        integration = self._integration
        cutter = integration.cutter
        with integration.guarded():
            inner = cutting.collating_loader(loader)
            cutter.obstacle = cutting.obstacle(trainer, loader, cutter.can_cut(inner))
            accumulation = integration.plan_batches(
                trainer.args.gradient_accumulation_steps,
                loader,
                accumulates=not trainer.is_deepspeed_enabled,  # its configuration is final by now
            )
            # For this fit only: the next may have the same arguments, and would grow it again.
            integration.patches.set(trainer.args, "gradient_accumulation_steps", accumulation)
            if cutter.cuts:
                cutter.look_at(trainer.model)
                self._in_parts.cut(inner, integration.patches)
                setattr(trainer, _LAST_FIT, self._in_parts.cut_evaluation)
        return loader

    def _on_epoch_begin(self, tell_callbacks: Callable[..., Any], *args: Any) -> Any:
        control = tell_callbacks(*args)
        # A sampler that groups by length draws from torch's generator, so an epoch is replayed from its beginning.
        with self._integration.guarded():
            saved = self._loaded.pop("epoch_random", None)
            if saved and self._loaded["epoch"] == int(self._trainer.state.epoch or 0):
                self._integration.randomness.load(saved).restore()
            else:
                self._integration.restore_randomness()
            self._epoch_random_state = RandomState.now()
            self._epoch = int(self._trainer.state.epoch or 0)
        return control

    def _fetch(self, get_batch_samples: Callable[..., Any], *args: Any) -> Any:
        trainer = self._trainer
        ended_before = self._integration.ended_before  # perhaps early
        last_step = ended_before.step if ended_before else trainer.state.max_steps
        has_stopped_early = trainer.control.should_training_stop  # in the evaluation that was due
        if self._from_this_run and (trainer.state.global_step >= last_step or has_stopped_early):
            trainer.control.should_training_stop = True  # resumed at its last step, the Trainer would make one more
            return [], None
        return self._in_parts.fetch(get_batch_samples, *args)

    def _on_step_begin(self, tell_callbacks: Callable[..., Any], *args: Any) -> Any:
        self._still_due = {}
        self._integration.step_begins()
        return tell_callbacks(*args)

    def _training_step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        program.inside_step(True)
        try:
            return self._in_parts.train(training_step, *args, **kwargs)
        finally:
            program.inside_step(False)  # the probe sees the optimizer itself, and callbacks may take their time

    def _on_step_end(self, tell_callbacks: Callable[..., Any], arguments: Any, trainer_state: Any, control: Any) -> Any:
        control = tell_callbacks(arguments, trainer_state, control)
        ends_an_epoch = float(trainer_state.epoch).is_integer()
        self._still_due = {"evaluate": control.should_evaluate, "save": control.should_save, "epoch_end": ends_an_epoch}
        self._after_step = self._integration.step_ended(trainer_state.global_step)
        if self._after_step is AfterStep.SAVE and arguments.save_strategy == "epoch" and ends_an_epoch:
            self._after_step = AfterStep.NOTHING  # the Trainer's own save follows, and would write over ours in place
        self._extra = self._after_step is not AfterStep.NOTHING and not control.should_save
        if self._after_step is not AfterStep.NOTHING:
            control.should_save = True
        if self._after_step is AfterStep.SAVE_AND_STOP:
            control.should_evaluate = False  # there may be no time for it, so it comes after the resume
        return control

    def _on_evaluate(self, tell_callbacks: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._still_due = self._still_due and {**self._still_due, "evaluate": False}
        self._integration.between_steps()
        return tell_callbacks(*args, **kwargs)

    def _on_epoch_end(self, tell_callbacks: Callable[..., Any], *args: Any) -> Any:
        self._still_due = {}
        self._integration.between_steps()
        return tell_callbacks(*args)

    def _on_log(self, tell_callbacks: Callable[..., Any], arguments: Any, state: Any, control: Any, logs: Any) -> Any:
        with self._integration.guarded():
            program.log({name: float(logs[name]) for name in ("loss", "eval_loss", "learning_rate") if name in logs})
        return tell_callbacks(arguments, state, control, logs)

    # Saving

    def _place_between_steps(self, step_just_ended: bool = True) -> Callable[[], dict[str, Any]]:
        integration = self._integration
        due = self._still_due if any(self._still_due.values()) else None
        shared = integration.place(after_fetch=not step_just_ended)
        epoch_state = self._epoch_random_state
        epoch = self._epoch

        def place() -> dict[str, Any]:
            epoch_random = epoch_state and integration.randomness.dump(epoch_state)
            return {**shared(), "due": due, "epoch": epoch, "epoch_random": epoch_random}

        return place

    def _folder(self) -> Path:
        return Path(self._trainer.args.output_dir) / f"checkpoint-{self._trainer.state.global_step}"

    def _save(self, save_checkpoint: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        folder = self._folder()
        # An evaluation that is still to come may find this step the best, which its checkpoint must then say.
        self._still_due = self._still_due and {
            **self._still_due,
            "save": self._still_due["evaluate"] and not self._extra,
        }

        def write() -> Path | None:
            with Patches() as patches:
                if self._after_step is not AfterStep.NOTHING:  # the job has asked for one to resume from
                    patches.set(trainer.args, "save_only_model", False)
                save_checkpoint(*args, **kwargs)
                is_resumable = not trainer.args.save_only_model
            if trainer.args.should_save and folder.is_dir():
                with self._integration.guarded():
                    place = self._place_between_steps()()
                    del place["random"]  # the Trainer has saved each rank's
                    state.write_place(folder, place)
                    self._mark(folder)
            trainer.accelerator.wait_for_everyone()
            return folder if is_resumable else None

        self._integration.save_together(trainer.state.global_step, write)

    def _mark(self, folder: Path) -> None:
        if self._extra:
            displaced = self._integration.displaced_by(str(folder.absolute()))
            own_folder.mark_as_ours(folder, displaced, self._trainer.state.best_model_checkpoint)
        else:
            own_folder.mark_as_the_trainers(folder)

    def _on_save(self, tell_callbacks: Callable[..., Any], *args: Any) -> Any:
        control = tell_callbacks(*args)
        self._extra = False
        if self._after_step is AfterStep.SAVE_AND_STOP:
            self._integration.stop()
        self._after_step = AfterStep.NOTHING
        return control
