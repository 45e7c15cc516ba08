"""Follows a Brain through `fit` and `evaluate`."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any, Callable

import torch
from speechbrain.core import Brain
from speechbrain.utils import checkpoints, distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import program
from .. import empty_epoch
from ..attaching import ASKED, is_automatic, say_stands_aside, was_asked
from ..cutting.parts import Part, parts_of
from ..fit_batches import length_of
from ..integration import SHARDED, Integration
from ..patches import Patches, UnknownHooks, require, wrap_for_good
from ..ranks import Ranks
from ..rest_of_epoch import RecordedBatches
from ..saving.describing import describe
from ..saving.snapshot import is_sharded
from ..voting import AfterStep
from . import cutting, state

_HOOKS = (
    *("_fit_train", "_fit_valid", "_should_save_intra_epoch_ckpt", "_save_intra_epoch_ckpt"),
    *("on_fit_start", "on_fit_batch_start", "on_fit_batch_end", "grad_accumulation_factor", "optimizer_step"),
)
_ATTACHED = "_clusterrun"  # an older release's `attach` sets this too
_LAST_FIT = "_clusterrun_cut_evaluation"
_VALIDATION_OPTION = "lower the recipe's validation batch"


def install(_module: str = "") -> None:
    wrap_for_good(Brain, "fit", lambda fit, brain, *args, **kwargs: _fit(brain, fit.__get__(brain), *args, **kwargs))
    wrap_for_good(Brain, "evaluate", _evaluate)
    wrap_for_good(checkpoints.Checkpointer, "list_checkpoints", _whole_checkpoints)


def attach(brain: Any) -> None:
    install()
    if not was_asked(brain):
        setattr(brain, ASKED, True)
        if type(brain).fit is not Brain.fit:  # it may never call Brain's
            brain.fit = functools.partial(_fit, brain, brain.fit)


def _whole_checkpoints(listed: Callable[[Any], list[Any]], checkpointer: Any) -> list[Any]:
    return list(filter(state.is_whole, listed(checkpointer)))


def _wants_attaching(brain: Any) -> bool:
    return program.supervised() and (is_automatic() or was_asked(brain)) and not hasattr(brain, _ATTACHED)


def _fit(brain: Any, fit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _wants_attaching(brain) or getattr(brain, "test_only", False):
        return fit(*args, **kwargs)
    try:
        require(brain, *_HOOKS)
        attachment = _Attachment(brain, [*args, *kwargs.values()], args[0] if args else kwargs.get("epoch_counter"))
    except Exception as error:
        say_stands_aside("SpeechBrain", str(error) if isinstance(error, UnknownHooks) else repr(error))
        attachment = None
    return attachment.follow(lambda: fit(*args, **kwargs)) if attachment else fit(*args, **kwargs)


def _evaluate(evaluate: Callable[..., Any], brain: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (program.supervised() and (is_automatic() or was_asked(brain))):
        return evaluate(brain, *args, **kwargs)
    with Patches() as patches, program.phase("evaluation"):
        cut = vars(brain).get(_LAST_FIT)
        if cut:
            cut(patches)
        return evaluate(brain, *args, **kwargs)


class _Attachment:
    def __init__(self, brain: Any, arguments: list[Any], epoch_counter: Any) -> None:
        self._brain = brain
        self._arguments = arguments
        self._epochs = epoch_counter
        alone = not brain.distributed_launch or getattr(distributed, "MAIN_PROC_ONLY", False)  # under run_on_main
        ranks = Ranks.of(1 if alone else int(os.environ.get("WORLD_SIZE", 1)))
        self._accumulates = cutting.accumulates(brain)
        self._integration = Integration("SpeechBrain", ranks, asked=was_asked(brain))
        self._in_parts = cutting.BatchInParts(brain, self._integration)
        self._step = 0  # our own count: a recipe with its own fit_batch may keep none
        self._stepped_batches = 0  # of this epoch; the gradients of later ones are in no checkpoint
        self._length: int | None = None
        self._loader: Any = None
        self._batches: RecordedBatches | None = None
        self._loaded: Any = None
        self._until_a_batch = Patches()  # from a resume in mid-epoch
        self._is_first_of_epoch = True
        self._accumulating = False  # in a batch after which no optimizer should step
        self._step_has_ended = False
        self._warned_of_steps = False

    def follow(self, fit: Callable[[], Any]) -> Any:
        brain = self._brain
        patches = self._integration.patches
        patches.set(brain, _ATTACHED, True)
        patches.wrap(brain, "on_fit_start", self._start)
        patches.wrap(brain, "_fit_train", self._train_epoch)
        patches.wrap(brain, "_fit_valid", self._validate)
        patches.wrap(brain, "fit_batch", self._fit_batch)
        patches.wrap(brain, "evaluate_batch", self._in_parts.evaluate)
        patches.wrap(brain, "on_fit_batch_end", _outside_the_step)
        patches.wrap(brain, "_should_save_intra_epoch_ckpt", self._after_batch)
        if brain.checkpointer is not None:
            patches.wrap(brain.checkpointer, "save_checkpoint", self._save)
            patches.wrap(brain.checkpointer, "load_checkpoint", self._load)
        hook = register_optimizer_step_post_hook(self._after_optimizer_step)
        try:
            result = fit()
        except BaseException as error:
            self._integration.end(error)
            raise
        finally:
            hook.remove()
            self._until_a_batch.undo()
        self._integration.end(None)
        if self._integration.cutter.cuts:
            setattr(brain, _LAST_FIT, self._cut_evaluation)
        return result

    # Resuming

    def _start(self, on_fit_start: Callable[[], Any]) -> Any:
        """The recipe loads what it would have loaded. Then this run's checkpoint follows, if it is another."""
        brain = self._brain
        checkpointer = brain.checkpointer
        if checkpointer is None:
            return on_fit_start()
        settings = [getattr(brain, "hparams", None), *self._arguments[1:]]
        ranks = self._integration.ranks
        saved = self._integration.find_checkpoint(
            lambda: describe(brain, brain.modules, checkpointer.checkpoints_dir, settings, ranks)
        )
        result = on_fit_start()
        if saved and not state.what_is_not_saved(brain, self._epochs) and self._is_newer(Path(saved.path), saved.step):
            for each in checkpointer.recoverables.values():
                if hasattr(each, "_speechbrain_recovery_skip_to"):
                    each._speechbrain_recovery_skip_to = None
            checkpointer.load_checkpoint(*checkpointer._construct_checkpoint_objects([Path(saved.path)]))
        return result

    def _is_newer(self, path: Path, step: int) -> bool:
        loaded = self._loaded
        if loaded is None:
            return True
        if loaded.path.resolve() == path.resolve():
            return False
        loaded_step = state.read_place(loaded.path).get("step", self._brain.optimizer_step)
        return bool(step > loaded_step or (step == loaded_step and not loaded.meta["end-of-epoch"]))

    def _load(self, original: Callable[[Any], None], checkpoint: Any) -> None:
        original(checkpoint)
        self._loaded = checkpoint

    def _resume(self) -> None:
        """Go on with the samples that the loaded checkpoint had left. Its files stay as they are."""
        brain = self._brain
        integration = self._integration
        place = state.read_place(self._loaded.path)
        self._step = place.get("step", brain.optimizer_step)
        integration.loaded(place)
        if self._loaded.meta["end-of-epoch"]:
            brain.step = 0
            integration.restore_randomness()
            return
        empty_epoch.forgive(brain, "on_stage_end", self._until_a_batch, integration.ranks)
        # SpeechBrain skips and counts the batches that are done, so its own files stay true.
        skips_itself = hasattr(self._loader, "_speechbrain_recovery_skip_to")
        factor = brain.grad_accumulation_factor
        done = (
            self._batches.go_on(place, self._length or 0, multiple=factor, skips=not skips_itself)
            if self._batches is not None
            else None
        )
        if done is not None:
            brain.step = done
            if skips_itself:
                self._loader._speechbrain_recovery_skip_to = done
        elif place.get("size", "unknown") != integration.batches.size_in_force:
            integration.ranks.tell(
                f"{self._loaded.path.name} gives its place in the epoch only as a count of batches. If the batch size "
                "was another then, part of this epoch's data is repeated or skipped."
            )
        elif not skips_itself and brain.step:
            integration.ranks.tell(
                "SpeechBrain can't find its place in this loader: this epoch may repeat and skip data."
            )

    # Epochs

    def _train_epoch(self, original: Callable[..., None], train_set: Any, *args: Any, **kwargs: Any) -> None:
        integration = self._integration
        is_first = self._loader is None
        self._length = length_of(train_set)
        if train_set is not self._loader:
            self._loader = train_set
            self._take_up(train_set, is_first=is_first)
        self._stepped_batches = self._brain.step
        self._is_first_of_epoch = True
        is_a_loader = isinstance(train_set, torch.utils.data.DataLoader)
        original(cutting.StartedWith(train_set, self._change_loader) if is_a_loader else train_set, *args, **kwargs)
        if self._batches is not None:  # any other loader may have saved state, which is a batch ahead by the next step
            integration.between_steps()

    def _take_up(self, loader: Any, *, is_first: bool) -> None:
        brain = self._brain
        integration = self._integration
        cutter = integration.cutter
        with integration.guarded():
            if is_first:
                cutter.obstacle = cutting.obstacle(brain, cutter.can_cut(loader))
                factor = integration.plan_batches(brain.grad_accumulation_factor, loader, accumulates=True)
                if factor != brain.grad_accumulation_factor:
                    integration.patches.set(brain, "grad_accumulation_factor", factor)  # for this fit only
                cutter.look_at(brain.modules)
            self._batches = integration.recorder_for(loader)
            if is_first and self._loaded is not None:
                self._resume()
        if is_first:
            self._begin()

    def _begin(self) -> None:
        brain = self._brain
        if brain.checkpointer is None:
            self._integration.ranks.tell("This Brain has no checkpointer, so every attempt starts from the beginning.")
            self._integration.begin(0, None, None)
            return
        sharded = is_sharded(brain.modules, brain.checkpointer.recoverables.values())
        obstacle = state.what_is_not_saved(brain, self._epochs)
        if obstacle and not self._integration.asked:
            self._integration.ranks.tell(f"No checkpoint is taken for this recipe: {obstacle}.")
            self._integration.begin(self._step, None, None)
            return
        brain_state = state.BrainState(brain, self._place)
        self._integration.begin(self._step, self._last_step(), brain_state, SHARDED if sharded else obstacle)

    def _last_step(self) -> int | None:
        if not self._length or not hasattr(self._epochs, "limit"):
            return None
        factor = self._brain.grad_accumulation_factor
        in_an_epoch = self._length // factor + self._fills_a_step(self._length % factor)
        epochs_left = self._epochs.limit - self._epochs.current + 1
        return int(self._step + epochs_left * in_an_epoch - self._brain.step // factor)

    def _fills_a_step(self, last_batches: int) -> bool:
        """SpeechBrain drops the gradients of an epoch's last batches unless they fill a step, as a shrink may undo."""
        growth = self._integration.batches.growth
        factor_at_first = self._brain.grad_accumulation_factor / growth
        return bool(last_batches) and (self._integration.asked or math.ceil(last_batches / growth) >= factor_at_first)

    def _change_loader(self, patches: Patches) -> None:
        if self._batches is not None:
            patches.set(self._loader, "batch_sampler", self._batches)
        self._integration.cutter.cut(self._loader, patches)

    def _validate(self, original: Callable[..., None], valid_set: Any, *args: Any, **kwargs: Any) -> None:
        self._integration.restore_randomness()
        with program.phase("validation"):
            original(self._cut_for_validation(valid_set), *args, **kwargs)

    def _cut_for_validation(self, loader: Any) -> Any:
        cutter = self._integration.cutter
        if not (cutter.can_cut(loader) and cutter.may_cut_validation(_VALIDATION_OPTION, adds_up_sums=True)):
            return loader
        return cutting.StartedWith(loader, lambda patches: cutter.cut(loader, patches))

    def _cut_evaluation(self, patches: Patches) -> None:
        """For `evaluate` after this fit. It makes its loader itself, and nothing else reads that."""
        cutter = self._integration.cutter

        def make_and_cut(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            loader = original(*args, **kwargs)
            cutter.cut(loader, patches)
            return loader

        if cutter.may_cut_validation(_VALIDATION_OPTION, adds_up_sums=True):
            patches.wrap(self._brain, "make_dataloader", make_and_cut)
            patches.wrap(self._brain, "evaluate_batch", self._in_parts.evaluate)

    # Batches

    def _fit_batch(self, original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        brain = self._brain
        integration = self._integration
        self._until_a_batch.undo()
        if self._is_first_of_epoch and self._batches is not None:
            self._batches.share()
        self._is_first_of_epoch = False
        if brain.step == self._stepped_batches + 1:
            integration.step_begins()
        parts = parts_of(batch)
        parts = parts and integration.batches.in_lockstep(parts)

        factor = brain.grad_accumulation_factor
        listed = self._batches.batches if self._batches is not None else []
        is_last = brain.step == (len(listed) or self._length)  # dynamic batches vary in number
        missing = -brain.step % factor if is_last and self._fills_a_step(brain.step % factor) else 0
        passes = (brain.step - self._stepped_batches) * len(parts or [batch])
        samples = len(listed[brain.step - 1]) if brain.step <= len(listed) else 0
        brain.step += missing
        self._accumulating = brain.step % factor != 0
        program.inside_step(True)
        try:
            if parts:
                loss = self._in_parts.fit(lambda part: original(part, *args, **kwargs), parts)
            else:
                with integration.cutter.reading(Part(batch, samples, 1.0), factor):
                    loss = original(batch, *args, **kwargs)
            self._step_has_ended = not self._accumulating or not (self._accumulates or integration.asked)
        finally:
            program.inside_step(False)
            brain.step -= missing
            self._accumulating = False
        if self._step_has_ended:
            self._stepped_batches = brain.step
            self._step_has_ended = not integration.watch.was_given_up(passes)
            self._step += self._step_has_ended
        return loss

    def _after_optimizer_step(self, *_: Any) -> None:
        """Warn of a recipe that steps after every batch. Many have a fit_batch that knows nothing of accumulation."""
        integration = self._integration
        if self._accumulating and not self._warned_of_steps and (integration.asked or integration.batches.growth > 1):
            self._warned_of_steps = True
            factor = self._brain.grad_accumulation_factor
            integration.ranks.tell(
                f"The recipe's fit_batch steps its optimizer without waiting for {factor} "
                "batches (grad_accumulation_factor), so the effective batch is smaller than the job's."
            )

    def _after_batch(self, should_save: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        brain = self._brain
        integration = self._integration
        if brain.step != self._stepped_batches:
            return False  # SpeechBrain's own interval waits for the step's end too
        after_step = AfterStep.NOTHING
        if self._step_has_ended:
            integration.log_loss(brain.avg_train_loss)
            after_step = integration.step_ended(
                self._step, is_whole=self._accumulates or integration.watch.optimizer_stepped
            )
        if after_step is AfterStep.SAVE_AND_STOP:
            brain._save_intra_epoch_ckpt()
            integration.stop()
        return should_save(*args, **kwargs) or after_step is AfterStep.SAVE

    # Saving

    def _place(self, step_just_ended: bool = True) -> tuple[int, state.Place]:
        integration = self._integration
        step = self._step
        done = self._stepped_batches
        epoch = self._batches.epoch if self._batches is not None else None
        shared = integration.place(after_fetch=not step_just_ended)

        def place() -> dict[str, Any]:
            in_the_epoch = epoch.place(done, integration.ranks.rank) if epoch else {}
            return {**shared(), "step": step, **in_the_epoch}

        return done, place

    def _save(
        self, original: Callable[..., Any], meta: Any = (), end_of_epoch: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        integration = self._integration
        checkpoint = None

        def write() -> Path | None:
            nonlocal checkpoint
            place = {"step": self._step}
            with integration.guarded():
                place = {**integration.place()(), **place} if end_of_epoch else self._place()[1]()
            checkpoint = original({**dict(meta), state.MARK: True}, end_of_epoch, *args, **kwargs)
            if checkpoint is not None:
                state.write_place(checkpoint.path, place)
            distributed.ddp_barrier()
            return Path(checkpoint.path if checkpoint else self._brain.checkpointer.checkpoints_dir)

        integration.save_together(self._step, write)
        return checkpoint


def _outside_the_step(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a recipe's hook outside the step's deadline: it may log or validate for longer than a step may take."""
    program.inside_step(False)
    return hook(*args, **kwargs)
