"""Attempts of an unchanged program, one after another in this process, with no supervisor. An error ends each."""

import contextlib

import lightning.pytorch as pl
import pytest
import speechbrain as sb
import torch
import transformers
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter
from torch.utils.data import DataLoader

from clusterrun.probe import program
from clusterrun.probe.frameworks.huggingface import attachment as to_trainer
from clusterrun.probe.frameworks.integration import PlannedStop
from clusterrun.probe.frameworks.lightning import attachment as to_lightning
from clusterrun.probe.frameworks.speechbrain import attachment as to_speechbrain

SAMPLES = list(range(16))  # four batches


class Fault(Exception):
    pass


@contextlib.contextmanager
def attempt(number, folder, *, told_to_stop=False, **variables):
    """`variables` are the job's, without their prefix. Yields the list of notes for the journal."""
    to_lightning.install(pl.Trainer.__module__)
    to_trainer.install(transformers.Trainer.__module__)
    to_speechbrain.install()
    notes = []
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Fault, PlannedStop):
        patch.setattr(program, "stop_requested", lambda: told_to_stop)
        patch.setattr(program, "supervised", lambda: True)
        patch.setattr(program._agent, "note", notes.append)
        job = {"ATTACH": "auto", "ATTEMPT": number, "CHECKPOINT_DIR": folder / "checkpoints", **variables}
        for name, value in job.items():
            patch.setenv(f"CLUSTERRUN_{name}", str(value))
        yield notes


class Module(pl.LightningModule):
    """It fails as it begins the step `fails_at`, or in the first validation after the step `fails_after`."""

    def __init__(self, fails_at=None, fails_after=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(1, 1)
        self.batches = []
        self._fails_at = fails_at
        self._fails_after = fails_after

    def training_step(self, batch, batch_idx):
        if self.global_step + 1 == self._fails_at:
            raise Fault
        self.batches.append(batch.tolist())
        return (self.layer(batch[:, None] / 16) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        if self.global_step == self._fails_after:
            raise Fault

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, folder, loader=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(accelerator="cpu", default_root_dir=folder, **quiet | {"max_epochs": 3} | options)
    trainer.fit(module, DataLoader(SAMPLES, 4) if loader is None else loader, DataLoader(SAMPLES, 16))
    return trainer


class Brain(sb.Brain):
    """It fails as `Module` does."""

    def __init__(self, folder, fails_at=None, fails_after=None):
        self.model = Module(fails_at, fails_after)
        self.counter = EpochCounter(3)
        checkpointer = Checkpointer(folder / "exp", {"model": self.model, "counter": self.counter})
        options = {"device": "cpu", "noprogressbar": True}
        super().__init__({"model": self.model}, lambda each: torch.optim.SGD(each, 0.1), {}, options, checkpointer)

    def compute_forward(self, batch, stage):
        is_training = stage == sb.Stage.TRAIN
        if self.optimizer_step + is_training == (self.model._fails_at if is_training else self.model._fails_after):
            raise Fault
        self.model.batches += [batch.tolist()] * is_training
        return self.model.layer(batch[:, None] / 16)

    def compute_objectives(self, outputs, batch, stage):
        return outputs.square().mean()

    def train(self, loader=None):
        self.fit(self.counter, DataLoader(SAMPLES, 4) if loader is None else loader, DataLoader(SAMPLES, 16))


class Model(torch.nn.Linear):
    """For the Trainer. Its validation loss never improves, and it fails in the validation `fails_in`."""

    def __init__(self, fails_in=None):
        torch.manual_seed(0)
        super().__init__(1, 1)
        self.validations = 0
        self._fails_in = fails_in

    def forward(self, labels):
        self.validations += not self.training
        if self.validations == self._fails_in:
            raise Fault
        return {"loss": super().forward(labels[:, None] / 16).square().mean() * self.training}


def arguments_for(folder, **options):
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 16}
    return transformers.TrainingArguments(folder / "exp", use_cpu=True, disable_tqdm=True, **sizes | options)


def train(model, arguments, **options):
    trainer = transformers.Trainer(
        model, arguments, lambda samples: {"labels": torch.tensor(samples)}, SAMPLES, SAMPLES, **options
    )
    trainer.train()
    return trainer
