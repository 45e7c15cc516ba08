"""Interrupts each real framework in one process, resumes it, and counts what that repeats and skips.

The model has one weight for each sample, and each use in an optimizer step adds 1 to it. Prints one line of JSON.
"""

import contextlib
import json
import logging
import os
import signal
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import speechbrain as sb
import torch
import transformers
from torch.utils.data import DataLoader

from clusterrun.probe import program
from clusterrun.probe.agent import shared_agent
from clusterrun.training import huggingface, lightning, speechbrain

SAMPLES, EPOCHS = list(range(100)), 2  # at batch 8, an epoch is 13 steps, the last of them short


class Crash(Exception):
    pass


@dataclass
class Attempt:
    folder: Path
    size: int
    accumulation: int
    integrated: bool
    crash_in_batch: int = 0
    sigterm_in_batch: int = 0

    @property
    def flag(self):
        """The accumulation that the command passes. An integration needs none."""
        return 1 if self.integrated else self.accumulation


class Tally(torch.nn.Module):
    def __init__(self, attempt):
        super().__init__()
        self.uses = torch.nn.Parameter(torch.zeros(len(SAMPLES)))
        self.attempt, self.batches, self.phases = attempt, 0, set()

    def forward(self, labels):
        self.phases.add(shared_agent().slot.read("phase"))
        self.batches += self.training
        if self.training and self.batches == self.attempt.crash_in_batch:
            raise Crash
        if self.training and self.batches == self.attempt.sigterm_in_batch:
            signal.raise_signal(signal.SIGTERM)
        assert len(labels) <= self.attempt.size
        return {"loss": -self.uses[labels].sum() * self.attempt.accumulation}


class Unevenly:
    """As when batches are filled by duration: another size makes batches that have nothing to do with the old."""

    def __init__(self, size):
        order = torch.randperm(len(SAMPLES), generator=torch.Generator().manual_seed(size))
        self.batches = [batch.tolist() for batch in order.split(size - 1)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


def batching(attempt, dynamic):
    return {"batch_sampler": Unevenly(attempt.size)} if dynamic else {"batch_size": attempt.size, "shuffle": True}


def run_speechbrain(attempt, tally, dynamic=False, half_written=False, steps_always=False):
    class Brain(sb.Brain):
        def compute_forward(self, batch, stage):
            return tally(batch)["loss"]

        def compute_objectives(self, loss, batch, stage):
            return loss

        def on_fit_batch_end(self, *_):
            if steps_always:
                self.optimizers_step()

    counter = sb.utils.epoch_loop.EpochCounter(EPOCHS)
    checkpointer = sb.utils.checkpoints.Checkpointer(attempt.folder, {"tally": tally, "counter": counter})
    if half_written and any(attempt.folder.iterdir()):
        (attempt.folder / "CKPT+cut").mkdir()
        (attempt.folder / "CKPT+cut/CKPT.yaml").write_text(
            "{unixtime: 9999999999, end-of-epoch: false, clusterrun: true}"
        )
    options = {"grad_accumulation_factor": attempt.flag, "ckpt_interval_steps": 5, "max_grad_norm": 1e9}
    brain = Brain({"tally": tally}, lambda p: torch.optim.SGD(p, 1), {}, options | {"device": "cpu"}, checkpointer)
    if attempt.integrated:
        speechbrain.attach(brain)
    brain.fit(counter, SAMPLES, [0], progressbar=False, train_loader_kwargs=batching(attempt, dynamic))


def run_lightning(attempt, tally, dynamic=False, steps=5, last=False, **options):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return tally(batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(tally.parameters(), 1)

    module = Module()
    module.tally = tally
    saved = sorted(attempt.folder.glob("epoch*.ckpt"), key=lambda path: path.stat().st_mtime_ns)
    callbacks = [pl.callbacks.ModelCheckpoint(attempt.folder, every_n_train_steps=steps, save_last=last)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        accumulate_grad_batches=attempt.flag,
        callbacks=[lightning.Callback(), *callbacks] if attempt.integrated else callbacks,
        **quiet | {"max_epochs": EPOCHS} | options,
    )
    resume = "last" if last else saved[-1] if saved else None
    trainer.fit(module, DataLoader(SAMPLES, **batching(attempt, dynamic)), DataLoader([0]), ckpt_path=resume)


def run_trainer(attempt, tally, **options):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            loss = (
                tally(**inputs)["loss"] / attempt.accumulation * getattr(self, "current_gradient_accumulation_steps", 1)
            )
            return (loss, {}) if return_outputs else loss

    arguments = transformers.TrainingArguments(
        attempt.folder,
        per_device_train_batch_size=attempt.size,
        gradient_accumulation_steps=attempt.flag,
        num_train_epochs=EPOCHS,
        **{"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"save_steps": 5, "eval_strategy": "epoch", "use_cpu": True, "disable_tqdm": True} | options,
    )
    trainer = Trainer(tally, arguments, lambda ids: {"labels": torch.tensor(ids)}, SAMPLES, [0])
    if attempt.integrated:
        huggingface.attach(trainer)
    save, saved = trainer.save_model, []
    trainer.save_model = lambda folder, **options: (saved.append(folder), save(folder, **options))
    trainer.train(resume_from_checkpoint=any(attempt.folder.glob("checkpoint-*")))
    assert len(saved) == len(set(saved)), "a checkpoint was written over"


def measure(run, *, integrated, before=(8, 1), after=(4, 2), crash=7, sigterm=0, every="", **options):
    with tempfile.TemporaryDirectory() as folder:
        shared_agent().slot.write("notes", "")
        first = Attempt(Path(folder), *before, integrated, 0 if sigterm else crash, sigterm)
        for attempt in first, Attempt(Path(folder), *after, integrated):
            os.environ.update(
                CLUSTERRUN_BATCH_SIZE=str(attempt.size), CLUSTERRUN_ACCUMULATION=str(attempt.accumulation)
            )
            os.environ.update(CLUSTERRUN_CHECKPOINT_EVERY_STEPS=str(every), CLUSTERRUN_CHECKPOINT_KEEP="2")
            torch.manual_seed(attempt.size)
            tally, ending = Tally(attempt), None
            try:
                run(attempt, tally, **options)
            except Crash:
                ending = "crash"
            except SystemExit as stop:
                ending = stop.code
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not shared_agent().slot.inside_step
            assert ending == (None if attempt is not first else program.PLANNED_STOP_STATUS if sigterm else "crash")
        surplus = tally.uses.detach().round() - EPOCHS
        found = {"repeated": int(surplus.clamp(min=0).sum()), "skipped": -int(surplus.clamp(max=0).sum())}
        if integrated:
            found |= {"from": shared_agent().slot.resumed_position, "phases": sorted(tally.phases - {""})}
        if "effective batch is smaller" in shared_agent().slot.read("notes"):
            found["warned"] = True
        return found | (
            {"kept": [path.name for path in first.folder.iterdir()]} if every and run is run_trainer else {}
        )


def main():
    program.supervised = lambda: True
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    alone, ours = {"integrated": False}, {"integrated": True}
    cases = {
        "SpeechBrain alone": (run_speechbrain, alone),
        "SpeechBrain": (run_speechbrain, ours),
        "SpeechBrain, dynamic batches": (run_speechbrain, ours | {"dynamic": True}),
        "SpeechBrain, 8 x 2 to 4 x 4": (run_speechbrain, ours | {"before": (8, 2), "after": (4, 4)}),
        "SpeechBrain, a half-written checkpoint": (run_speechbrain, ours | {"half_written": True}),
        "SpeechBrain, SIGTERM in an epoch's last step": (run_speechbrain, ours | {"sigterm": 13}),
        "SpeechBrain, a recipe that never accumulates": (run_speechbrain, ours | {"steps_always": True}),
        "Lightning alone": (run_lightning, alone),
        "Lightning alone, same size": (run_lightning, alone | {"after": (8, 1)}),
        "Lightning alone, from an epoch's end": (run_lightning, alone | {"steps": None, "crash": 15}),
        "Lightning alone, with max_steps and max_epochs": (
            run_lightning,
            alone | {"steps": None, "crash": 15, "max_steps": 26, "after": (8, 1)},
        ),
        "Lightning": (run_lightning, ours),
        "Lightning, dynamic batches": (run_lightning, ours | {"dynamic": True}),
        "Lightning, from an epoch's end": (run_lightning, ours | {"crash": 15, "steps": None}),
        "Lightning, from an epoch's end, with max_steps": (
            run_lightning,
            ours | {"crash": 15, "steps": None, "max_steps": 26, "max_epochs": -1},
        ),
        "Lightning, from an epoch's last batch": (run_lightning, ours | {"crash": 15, "steps": 13}),
        "Lightning, from a validation in mid-step": (
            run_lightning,
            ours | {"before": (8, 2), "after": (4, 4), "steps": None, "val_check_interval": 5},
        ),
        "Lightning, SIGTERM in an epoch's last step, from last.ckpt": (
            run_lightning,
            ours | {"sigterm": 13, "last": True},
        ),
        "Trainer alone": (run_trainer, alone),
        "Trainer, a save due at an epoch's end": (
            run_trainer,
            ours | {"crash": 15, "every": 13, "save_strategy": "epoch"},
        ),
        "Trainer, SIGTERM": (run_trainer, ours | {"sigterm": 7, "every": 3}),
    }
    with contextlib.redirect_stdout(sys.stderr):
        results = {name: measure(run, **options) for name, (run, options) in cases.items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
