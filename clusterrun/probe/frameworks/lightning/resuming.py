"""Puts Lightning's loops at the very place of a checkpoint.

By itself, Lightning starts the loader over, leaves out a validation that was due, and has the epoch's hooks and its
plateau scheduler miss their turn. So the first batch after a resume is led by hand.
"""

from __future__ import annotations

import copy
import pickletools
import zipfile
from typing import Any, Callable

from ..integration import Integration
from ..rest_of_epoch import RecordedBatches
from ..saving.fit_folder import Saved
from ..saving.identity import Ending
from .plateau import Plateaus

# In a checkpoint's place, where it was taken between two batches. Most of Lightning's own, from a hook, have neither.
STEP_ENDED = "step ended"  # and the validation that may be due has not begun
STEP_BEGINS = "step begins"


def moment_in_a_hook(trainer: Any) -> str | None:
    """Of a checkpoint that is being saved from a hook. Only `on_train_batch_end` comes as a step ends."""
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    return STEP_ENDED if counts.completed < counts.processed and not trainer.fit_loop._should_accumulate() else None


def is_older(given: Any, saved: Saved) -> bool:
    """Whether the checkpoint that the program asks for, if any, is no further on than this run's newest."""
    try:
        step = _global_step_of(given) if given else 0
    except Exception:  # it is in a format or a place that only Lightning can read, or it is damaged
        return True
    return bool(step <= saved.step)


def _global_step_of(path: Any) -> int:
    """Read from the pickle's instructions, without running them: the file may be anyone's."""
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    values = (value for opcode, value, _ in pickletools.genops(pickled) if not opcode.name.endswith("PUT"))
    step: Any = next(next(values) for value in values if value == "global_step")
    return int(step)


def take_the_average(trainer: Any) -> None:
    """A fit that is resumed at its end has no `on_train_end`, where the module would get its averaged weights."""
    for callback in trainer.callbacks:
        names = {cls.__name__ for cls in type(callback).__mro__}
        # With BatchNorm, SWA has a last epoch on the average, so the checkpoint holds that already.
        is_swa = "StochasticWeightAveraging" in names and not getattr(callback, "_model_contains_batch_norm", True)
        if is_swa or "WeightAveraging" in names:
            callback.on_train_end(trainer, trainer.lightning_module)


class Resumption:
    def __init__(self, trainer: Any, integration: Integration, place: dict[str, Any]) -> None:
        self._trainer = trainer
        self._integration = integration
        self._place = place
        self._moment = place.get("moment")
        self._epoch = -1
        self._done: int | None = None  # batches of the epoch; None where the loader starts from its beginning
        self._lent_a_step = False

    def before_the_loop(self, ended_before: Ending | None, plateaus: Plateaus) -> None:
        trainer = self._trainer
        plateaus.go_on(self._place)
        batches = trainer.fit_loop.epoch_loop.batch_progress
        if self._moment == STEP_ENDED and batches.current.completed < batches.current.processed:
            batches.increment_completed()  # or Lightning would leave out the validation and the epoch's end
        if ended_before and trainer.global_step >= ended_before.step and self._moment != STEP_ENDED:
            trainer.should_stop = True  # no checkpoint holds that it had stopped early
        self._begin_a_new_epoch_if_the_last_had_ended()
        # At `max_steps` Lightning would not enter the loop, and so leave out the last validation.
        loop = trainer.fit_loop.epoch_loop
        self._lent_a_step = self._moment == STEP_ENDED and loop.max_steps == self._trainer.global_step
        loop.max_steps += self._lent_a_step

    def _begin_a_new_epoch_if_the_last_had_ended(self) -> None:
        """With `max_steps`, Lightning takes every checkpoint for one in mid-epoch, and would count an empty epoch."""
        fit_loop = self._trainer.fit_loop
        epochs = fit_loop.epoch_progress.current
        if fit_loop.restarting and not self._moment and epochs.ready == epochs.started == epochs.processed:
            # `bool()` is False. Unlike a lambda, it can be pickled with the Trainer for a spawned worker.
            self._integration.patches.set(fit_loop, "_iteration_based_training", bool)
            fit_loop.restarting = False

    def find_the_place(self, batches: RecordedBatches | None) -> None:
        trainer = self._trainer
        self._epoch = trainer.current_epoch
        counts = trainer.fit_loop.epoch_loop.batch_progress.current
        length = trainer.num_training_batches
        in_mid_epoch = trainer.fit_loop.restarting and counts.processed > 0
        if not (self._moment or in_mid_epoch):
            return
        if not self._moment and trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
            self._set_count(max(counts.processed, length) if length < float("inf") else counts.processed)
            return
        done = batches.go_on(self._place, length) if batches is not None else None
        if done is None or batches is None:
            if counts.processed and not hasattr(trainer.train_dataloader, "load_state_dict"):
                self._tell("Lightning can't find its place in this loader: this epoch may repeat and skip data.")
            done = counts.processed
        elif done >= length:
            batches.begin_afresh()
        elif len(batches.batches) > length:
            self._tell("At this batch size the rest of the epoch is longer than a whole one, so its end is left out.")
        self._done = done
        self._set_count(done)

    def _set_count(self, done: int) -> None:
        counts = self._trainer.fit_loop.epoch_loop.batch_progress.current
        more = done - counts.processed
        vars(counts).update({name: count + more for name, count in vars(counts).items()})

    def before_the_epoch(self, on_advance_start: Callable[[], None]) -> None:
        on_advance_start()
        if getattr(self._trainer.fit_loop, "restarted_mid_epoch", False) and self._done is not None:
            self._call_the_epochs_hooks()

    def _call_the_epochs_hooks(self) -> None:
        """A program sets up in `on_train_epoch_start` what no checkpoint holds. What one does hold stays as loaded."""
        trainer = self._trainer
        module = trainer.lightning_module
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        states = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        rates = [copy.copy(group["lr"]) for group in groups]
        outer_hook = module._current_fx_name
        module._current_fx_name = "on_train_epoch_start"  # which allows `log`
        for callback in trainer.callbacks:
            if not callback.state_dict():
                callback.on_train_epoch_start(trainer, module)
        module.on_train_epoch_start()
        module._current_fx_name = outer_hook
        for scheduler, state in zip(schedulers, states):
            scheduler.load_state_dict(state)
        for group, rate in zip(groups, rates):
            group["lr"] = rate

    def first_batch(self, fetcher: Any) -> bool:
        """Get ready for it. False if there is to be none yet, since the checkpoint's own step has its end to come."""
        trainer = self._trainer
        fit_loop = trainer.fit_loop
        loop = fit_loop.epoch_loop
        loop.max_steps -= self._lent_a_step
        counts = loop.batch_progress.current
        if self._done is None or trainer.current_epoch != self._epoch:
            if self._place:
                fit_loop._restarting = False  # as below
            if not counts.ready:  # Lightning started the loader before it told the sampler which epoch this is
                self._integration.restore_randomness()
                self._start_again(fetcher, 0)
            return True
        vars(counts).update(dict.fromkeys(vars(counts), self._done))
        self._start_again(fetcher, self._done)
        if self._moment:
            loop.restarting = False
        fit_loop._restarting = False  # or the plateau scheduler would miss this epoch
        return self._moment != STEP_ENDED

    def _start_again(self, fetcher: Any, done: int) -> None:
        if not hasattr(self._trainer.train_dataloader, "load_state_dict"):
            iter(fetcher)
            fetcher.fetched += done

    def _tell(self, text: str) -> None:
        self._integration.ranks.tell(text)
