"""SpeechBrain. Call `attach(brain)` before `fit`, or leave the recipe as it is and start it with

    python -m clusterrun.training.speechbrain train.py hparams.yaml

A Brain has no callbacks, and recipes override its public hooks, so its methods are wrapped on the instance.
"""

from __future__ import annotations

import functools
import json
import math
import runpy
import sys
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

from speechbrain import Brain
from speechbrain.utils.distributed import ddp_barrier, ddp_prevent_block
from speechbrain.utils.epoch_loop import EpochCounter
from torch.optim.optimizer import register_optimizer_step_post_hook

from clusterrun.probe import program
from clusterrun.training.frameworks.integration import AfterStep, Integration, tell_once, world_size
from clusterrun.training.frameworks.rest_of_epoch import RecordedBatches, fixed_batch_size

# SpeechBrain lists a checkpoint from its first file on. One that has our mark is whole only once it has our file.
_MARK = "clusterrun"
_FILE = "clusterrun.json"


def attach(brain: Brain) -> None:
    """Make `brain` save when the job asks, and resume at the same sample. Outside a run, this does nothing."""
    if program.supervised() and not hasattr(brain, "_clusterrun"):
        brain._clusterrun = _Attachment(brain)


class _Attachment:
    def __init__(self, brain: Brain) -> None:
        self.brain = brain
        self.integration = Integration()
        self.step = 0  # our own count: a recipe with its own fit_batch may keep none
        self.stepped_batches = 0  # of this epoch; the gradients of later ones are in no checkpoint
        self.length: int | None = None
        self.batches: RecordedBatches | None = None
        self.loaded: Any = None
        self.epochs: Any = None
        self.begun = False
        self.warned_of_steps = False
        self.accumulating = False  # in a batch after which no optimizer should step
        brain.grad_accumulation_factor = self.integration.accumulation(brain.grad_accumulation_factor)
        _wrap(brain, "fit", self.fit)
        _wrap(brain, "_fit_train", self.train_epoch)
        _wrap(brain, "fit_batch", self.fit_batch)
        _wrap(brain, "_should_save_intra_epoch_ckpt", self.after_batch)
        _wrap(brain, "on_fit_batch_end", _outside_the_step)
        brain._fit_valid = program.phase("validation")(brain._fit_valid)
        brain.evaluate = program.phase("evaluation")(brain.evaluate)
        if brain.checkpointer is None:
            tell_once("This Brain has no checkpointer, so every attempt starts from the beginning.")
        else:
            _wrap(brain.checkpointer, "save_checkpoint", self.save)
            _wrap(brain.checkpointer, "load_checkpoint", self.load)
            _wrap(brain.checkpointer, "list_checkpoints", lambda listed: list(filter(_is_whole, listed())))

    def fit(self, original: Callable[..., None], epoch_counter: Any, *args: Any, **kwargs: Any) -> None:
        self.begun = False
        self.loaded = None
        self.epochs = epoch_counter
        hook = register_optimizer_step_post_hook(self.after_optimizer_step)
        try:
            original(epoch_counter, *args, **kwargs)
        finally:
            hook.remove()
            self.integration.end()

    def train_epoch(self, original: Callable[..., None], train_set: Any, *args: Any, **kwargs: Any) -> None:
        self.batches = RecordedBatches.install(train_set, self.integration.settings.batch_size)
        try:
            self.length = len(train_set) if isinstance(train_set, Sized) else None
        except TypeError:  # a DataLoader over a stream
            self.length = None
        if not self.begun:
            self.begun = True
            self.resume(train_set)
            self.integration.check_batch_size(fixed_batch_size(train_set))
            if self.brain.checkpointer is not None:
                self.integration.begin(self.step, self.last_step())
        self.stepped_batches = self.brain.step
        original(train_set, *args, **kwargs)

    def last_step(self) -> int | None:
        if not self.length or not isinstance(self.epochs, EpochCounter):
            return None
        accumulation = self.brain.grad_accumulation_factor
        epochs_left = self.epochs.limit - self.epochs.current + 1
        return int(self.step + epochs_left * math.ceil(self.length / accumulation) - self.brain.step // accumulation)

    def resume(self, loader: Any) -> None:
        """Go on with the samples that the loaded checkpoint had left. Its files stay as they are."""
        if self.loaded is None:
            return
        brain = self.brain
        path = self.loaded.path / _FILE
        saved = json.loads(path.read_text()) if path.exists() else {"step": brain.optimizer_step}
        self.step = saved["step"]
        if self.loaded.meta["end-of-epoch"]:
            brain.step = 0
        elif self.batches is not None and saved.get("rest"):
            rest = self.batches.load(saved["rest"])
            done = max(0, len(loader) - len(rest))
            brain.step = done + -done % brain.grad_accumulation_factor
            self.batches.go_on(brain.step, rest)
            # SpeechBrain skips and counts the batches that are done, so its own files stay true.
            if hasattr(loader, "_speechbrain_recovery_skip_to"):
                self.batches.go_on(0, self.batches.epoch)
                loader._speechbrain_recovery_skip_to = brain.step
            self.length = brain.step + len(rest)
        elif saved.get("size", "unknown") != self.integration.settings.batch_size:
            tell_once(
                f"{self.loaded.path.name} gives its place in the epoch only as a count of batches. If the batch size "
                "was another then, part of this epoch's data is repeated or skipped."
            )

    def fit_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        brain = self.brain
        length = len(self.batches.epoch) if self.batches else self.length  # dynamic batches vary in number
        # SpeechBrain drops the gradients of an epoch's last batches unless they fill a step, which a shrink undoes.
        missing = -brain.step % brain.grad_accumulation_factor if brain.step == length else 0
        brain.step += missing
        self.accumulating = brain.step % brain.grad_accumulation_factor != 0
        program.inside_step(True)
        try:
            loss = original(*args, **kwargs)
            if not self.accumulating:
                self.step = self.step + 1
                self.stepped_batches = brain.step - missing
            return loss
        finally:
            program.inside_step(False)
            brain.step -= missing
            self.accumulating = False

    def after_optimizer_step(self, *_: Any) -> None:
        """Warn of a recipe that steps after every batch. Many have a fit_batch that knows nothing of accumulation."""
        if self.accumulating and not self.warned_of_steps:
            self.warned_of_steps = True
            tell_once(
                f"The recipe's fit_batch steps its optimizer without waiting for {self.brain.grad_accumulation_factor} "
                "batches (grad_accumulation_factor), so the effective batch is smaller than the job's."
            )

    def after_batch(self, original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        brain = self.brain
        if brain.step != self.stepped_batches:
            return False  # SpeechBrain's own interval waits for the step's end too
        program.log({"loss": float(brain.avg_train_loss)})
        after_step = self.integration.step_ended(self.step)
        if brain.checkpointer is None:
            return False
        if after_step is AfterStep.SAVE_AND_STOP:
            brain._save_intra_epoch_ckpt()
            self.integration.stop(self.step)
        return original(*args, **kwargs) or after_step is AfterStep.SAVE

    def save(
        self, original: Callable[..., Any], meta: Any = (), end_of_epoch: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        def write() -> Any:
            alone = world_size() > 1 and ddp_prevent_block()  # under run_on_main
            state: dict[str, Any] = {"step": self.step, "size": self.integration.settings.batch_size}
            if self.batches is not None and not end_of_epoch and not alone:
                state["rest"] = self.batches.dump(self.stepped_batches)
            checkpoint = original({**dict(meta), _MARK: True}, end_of_epoch, *args, **kwargs)
            ddp_barrier()
            if checkpoint is not None:
                partial = checkpoint.path / f"{_FILE}.partial"
                partial.write_text(json.dumps(state))
                partial.replace(checkpoint.path / _FILE)
            ddp_barrier()
            return checkpoint

        return self.integration.save(self.step, write)

    def load(self, original: Callable[..., None], checkpoint: Any) -> None:
        original(checkpoint)
        self.loaded = checkpoint


def _outside_the_step(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a recipe's hook outside the step's deadline: it may log or validate for longer than a step may take."""
    program.inside_step(False)
    return hook(*args, **kwargs)


def _is_whole(checkpoint: Any) -> bool:
    return bool(checkpoint.meta) and (_MARK not in checkpoint.meta or (checkpoint.path / _FILE).exists())


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def _run_recipe() -> None:
    if len(sys.argv) < 2:
        sys.exit("usage: python -m clusterrun.training.speechbrain RECIPE.py HPARAMS.yaml [options]")
    initialise = Brain.__init__

    @functools.wraps(initialise)
    def initialise_and_attach(brain: Brain, *args: Any, **kwargs: Any) -> None:
        initialise(brain, *args, **kwargs)
        attach(brain)

    Brain.__init__ = initialise_and_attach
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_recipe()
