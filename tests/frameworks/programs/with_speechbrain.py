import random
import sys

import toy  # isort: skip
import speechbrain as sb
import torch
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter


class Brain(sb.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch)["loss"]

    def compute_objectives(self, loss, batch, stage):
        return loss

    def init_optimizers(self):
        super().init_optimizers()
        toy.LEDGER.optimizer = self.optimizer
        self.plateau = toy.plateau_for(self.optimizer)
        self.checkpointer.add_recoverable("plateau", self.plateau)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if should_step and self.optimizer_step < 3:
            self.hparams.noam(self.optimizer)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.TRAIN:
            toy.LEDGER.epoch_ends()
        elif stage == sb.Stage.VALID:
            self.plateau.step(1.0)
            self.checkpointer.save_and_keep_only(meta={"loss": stage_loss, "epoch": epoch}, min_keys=["loss"])


class StepsEachBatch(Brain):
    def fit_batch(self, batch):
        loss = self.compute_forward(batch, sb.Stage.TRAIN)
        loss.backward()
        self.optimizers_step()
        return loss.detach()


class WrapsFitBatch(Brain):
    def fit_batch(self, batch):
        loss = super().fit_batch(batch)
        self.optimizer.param_groups[0]["lr"] *= 0.99
        return loss


class AccumulatesItself(Brain):
    def fit_batch(self, batch):
        steps = self.step % self.grad_accumulation_factor == 0
        with self.no_sync(not steps):
            loss = self.compute_forward(batch, sb.Stage.TRAIN)
            (loss / self.grad_accumulation_factor).backward()
        if steps:
            self.optimizers_step()
        return loss.detach()


class AgreesToSkip(Brain):
    def fit_batch(self, batch):
        failed = torch.zeros(())
        try:
            loss = self.compute_forward(batch, sb.Stage.TRAIN)
        except RuntimeError:
            failed += 1
        torch.distributed.all_reduce(failed)
        if failed:
            return torch.zeros(())
        loss.backward()
        self.optimizers_step()
        return loss.detach()


size = int(sys.argv[1]) if sys.argv[1:] else toy.BATCH
accumulation = int(sys.argv[2]) if sys.argv[2:] else toy.ACCUMULATION
options = {"device": toy.DEVICE, "distributed_backend": "gloo", "noprogressbar": True, "max_grad_norm": 0.5}
if toy.RANKS > 1:
    torch.distributed.init_process_group("gloo")
if toy.OPTIONS.get("data_parallel"):
    torch.cuda.device_count = lambda: 2  # without a device, DataParallel calls its module directly
    options["data_parallel_backend"] = True
random.seed(toy.RANK)
model = toy.Model()
counter = EpochCounter(toy.EPOCHS)
noam = sb.nnet.schedulers.NoamScheduler(0.02, 2)
checkpointer = Checkpointer(toy.output_folder(), {"model": model, "counter": counter, "noam": noam})
brain = globals()[toy.OPTIONS.get("brain", "Brain")](
    {"model": model},
    toy.optimizer_for,
    {"noam": noam},
    options | {"grad_accumulation_factor": accumulation},
    checkpointer,
)
train = toy.TRAIN
batching = {"batch_size": size, "shuffle": True, "num_workers": toy.OPTIONS.get("workers", 0)}
if toy.OPTIONS.get("sampler") == "dynamic":
    lengths = [1 + sample % 7 for sample in train]
    sampler = sb.dataio.sampler.DynamicBatchSampler(train, 128, bucket_boundaries=[2, 4, 8], lengths_list=lengths)
    batching = {"batch_sampler": sampler}
elif toy.OPTIONS.get("sampler") == "own":
    train = sb.dataio.dataloader.SaveableDataLoader(train, batch_sampler=toy.ByDuration())
brain.fit(counter, train, toy.HELD_OUT, train_loader_kwargs=batching, valid_loader_kwargs={"batch_size": toy.BATCH})
best = checkpointer.find_checkpoint(min_key="loss").meta
toy.report(model, best=[best["epoch"], best["loss"]])
