import importlib
import random
import sys
from pathlib import Path

import toy  # isort: skip
import torch
from torch.utils.data import DataLoader, Subset

pl = importlib.import_module(toy.OPTIONS.get("package", "lightning.pytorch"))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toy.Model()

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.model(batch)["loss"]
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.model(batch)["loss"], sync_dist=True)
        self.log("flat", 1.0)

    def on_train_epoch_end(self):
        toy.LEDGER.epoch_ends()

    def configure_optimizers(self):
        toy.LEDGER.optimizer = optimizer = toy.optimizer_for(self.parameters())
        each_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"}
        return [optimizer], [each_step, {"scheduler": toy.plateau_for(optimizer), "monitor": "flat"}]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.model(batch)["loss"])
        self.optimizers().step()

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class SwapsInAnAverage(Module):
    def on_validation_start(self):
        self.kept = [parameter.data.clone() for parameter in self.parameters()]
        for parameter in self.parameters():
            parameter.data.mul_(0.5)

    def on_validation_end(self):
        for parameter, kept in zip(self.parameters(), self.kept, strict=True):
            parameter.data.copy_(kept)


class Inquisitive(Module):
    """It reads a loader, pairs a batch with its outputs, holds a TorchScript layer, and exports other weights."""

    def __init__(self):
        super().__init__()
        self.scripted = torch.jit.script(torch.nn.BatchNorm1d(2, affine=False))

    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "samples": batch}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert torch.equal(outputs["samples"], batch)

    def on_validation_epoch_end(self):
        with torch.random.fork_rng():
            assert len(next(iter(self.trainer.val_dataloaders))) == toy.BATCH

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 5:
            weight = self.model.layers[0].weight.data
            weight.neg_()
            self.trainer.save_checkpoint("average.ckpt")
            weight.neg_()


class CountsItsBatches(DataLoader):
    done = 0

    def __iter__(self):
        for batch in list(super().__iter__())[self.done :]:
            self.done += 1
            yield batch
        self.done = 0

    def state_dict(self):
        return {"done": self.done % len(self)}

    def load_state_dict(self, state):
        self.done = state["done"]


def fit(train):
    size = int(sys.argv[1]) if sys.argv[1:] else toy.BATCH
    module = globals()[toy.OPTIONS.get("module", "Module")]()
    best = pl.callbacks.ModelCheckpoint(toy.output_folder(), monitor="loss", save_last=toy.OPTIONS.get("save_last"))
    automatic = {"gradient_clip_val": 0.5, "accumulate_grad_batches": toy.ACCUMULATION}
    if sys.argv[2:]:
        automatic["accumulate_grad_batches"] = int(sys.argv[2])
    trainer = pl.Trainer(
        accelerator=toy.DEVICE,
        devices=toy.RANKS,
        callbacks=[best, *[pl.callbacks.EarlyStopping("flat", patience=1)] * toy.OPTIONS.get("stops_early", 0)],
        logger=False,
        enable_progress_bar=toy.OPTIONS.get("progress_bar", False),
        enable_model_summary=False,
        **{"max_epochs": toy.EPOCHS}
        | (automatic if module.automatic_optimization else {})
        | toy.OPTIONS.get("trainer", {}),
    )
    batching = {"batch_size": size, "shuffle": True, "num_workers": toy.OPTIONS.get("workers", 0)}
    if toy.OPTIONS.get("sampler") == "own":
        batching = {"batch_sampler": toy.ByDuration()}
    loaders = DataLoader(train, **batching), DataLoader(toy.HELD_OUT, toy.BATCH)
    if toy.OPTIONS.get("stateful"):
        loaders = CountsItsBatches(train, size), loaders[1]
    trainer.fit(module, *loaders, ckpt_path=toy.OPTIONS.get("start_from"))
    toy.report(
        module.model,
        best=[Path(best.best_model_path).stem, float(best.best_model_score)],
        logged=sorted(trainer.callback_metrics),
    )


random.seed(toy.RANK)
folds = toy.OPTIONS.get("folds", 1)
for toy.LEDGER.fit in range(folds):
    if not (toy.OPTIONS.get("skips_done") and Path(f"result-{toy.LEDGER.fit}.json").exists()):
        fit(Subset(range(1000), [sample + 208 * toy.LEDGER.fit for sample in toy.TRAIN]))
