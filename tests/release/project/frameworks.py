"""One epoch of six steps in each framework, with its integration. Writes what each did to `result.json`.

Each resumes from its folder in `checkpoints/`. While `broken` exists, each stops in its fourth batch. All three share
a process, as importing them is most of the cost.
"""

import contextlib
import json
import os
import random
from pathlib import Path

import lightning.pytorch as pl
import speechbrain as sb
import torch
import transformers
from surface import parameters

from clusterrun.training import huggingface, lightning, speechbrain

SIZE = int(os.environ["CLUSTERRUN_BATCH_SIZE"])
SAMPLES = list(range(48))
# Another batch size draws another order, so only the checkpoint can tell which samples are left.
ORDER = random.Random(SIZE).sample(SAMPLES, len(SAMPLES))
INPUTS = torch.arange(48 * 3.0).reshape(48, 3).sin()


class Broken(Exception):
    pass


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3))
        self.samples = []

    def forward(self, labels):
        if Path("broken").exists() and len(self.samples) == 3 * SIZE:
            raise Broken
        self.samples += labels.tolist()
        return {"loss": (INPUTS[labels] @ self.weight - INPUTS[labels].sum(1)).square().mean()}


def optimizer_for(weights):
    return torch.optim.SGD(weights, lr=0.02, momentum=0.9)


def train_with_speechbrain(line, folder):
    class Brain(sb.Brain):
        def compute_forward(self, batch, stage):
            return line(batch)["loss"]

        def compute_objectives(self, loss, batch, stage):
            return loss

    counter = sb.utils.epoch_loop.EpochCounter(1)
    checkpointer = sb.utils.checkpoints.Checkpointer(folder, {"line": line, "counter": counter})
    brain = Brain({"line": line}, optimizer_for, {}, {"device": "cpu"}, checkpointer)
    speechbrain.attach(brain)
    brain.fit(counter, SAMPLES, progressbar=False, train_loader_kwargs={"batch_size": SIZE, "sampler": ORDER})
    return brain.optimizer_step


def train_with_lightning(line, folder):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            return line(batch)["loss"]

        def configure_optimizers(self):
            return optimizer_for(line.parameters())

    module = Module()
    module.line = line
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir=folder,
        callbacks=[lightning.Callback()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    loader = torch.utils.data.DataLoader(SAMPLES, batch_size=SIZE, sampler=ORDER)
    trainer.fit(module, loader, ckpt_path=max(folder.glob("*.ckpt"), default=None))
    return trainer.global_step


def train_with_huggingface(line, folder):
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=SIZE, num_train_epochs=1, use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(
        line,
        arguments,
        lambda indices: {"labels": torch.tensor(indices)},
        SAMPLES,
        optimizers=(optimizer_for(line.parameters()), None),
    )
    huggingface.attach(trainer)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer.state.global_step


result = {}
for name, train, added_line in [
    ("speechbrain", train_with_speechbrain, speechbrain.attach),
    ("lightning", train_with_lightning, lightning.Callback),
    ("huggingface", train_with_huggingface, huggingface.attach),
]:
    model = Line()
    with contextlib.suppress(Broken):
        last_step = train(model, Path("checkpoints", name))
        result[name] = {
            "last_step": last_step,
            "samples": model.samples,
            "weights": model.weight.tolist(),
            "parameters": parameters(added_line),
        }
Path("result.json").write_text(json.dumps(result))
