"""A short, timed fit of M5. The program's arguments name the framework and the batch size."""

import sys
import time

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from clusterrun.jobs.m5.train import M5, Clips
from clusterrun.jobs.words import find_words

BATCH = int(sys.argv[2])
UNTIMED_STEPS = 5  # in which DDP arranges its buckets, and the integration looks at the loss
STEPS_A_FIT = UNTIMED_STEPS + 1 + 320 // BATCH

corpus = find_words("bundled")
clips = Clips(corpus.train, corpus.words, training=True)
SAMPLES = [clips[n % len(clips)] for n in range(2 * BATCH * STEPS_A_FIT)]
begun_at: list[float] = []


class Timed(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = M5(len(corpus.words))

    def forward(self, clips: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        begun_at.append(time.perf_counter())
        return {"loss": F.cross_entropy(self.network(clips), labels)}


def fit_with_speechbrain(model: Timed) -> None:
    import speechbrain as sb

    class Brain(sb.Brain):
        def _wrap_distributed(self) -> None:  # SpeechBrain's own would put in SyncBatchNorm, which needs a GPU
            self.modules["model"] = torch.nn.parallel.DistributedDataParallel(model)

        def compute_forward(self, batch, stage):
            return self.modules.model(*batch)["loss"]

        def compute_objectives(self, loss, batch, stage):
            return loss

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    counter = sb.utils.epoch_loop.EpochCounter(1)
    checkpointer = sb.utils.checkpoints.Checkpointer("exp", {"model": model, "counter": counter})
    options = {"device": "cpu", "distributed_backend": "gloo", "noprogressbar": True}
    brain = Brain({"model": model}, torch.optim.AdamW, {}, options, checkpointer)
    brain.fit(counter, SAMPLES, train_loader_kwargs={"batch_size": BATCH})


def fit_with_lightning(model: Timed) -> None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, **quiet).fit(module, DataLoader(SAMPLES, BATCH))


def fit_with_trainer(model: Timed) -> None:
    import transformers

    def collate(samples):
        return dict(zip(("clips", "labels"), torch.utils.data.default_collate(samples), strict=True))

    arguments = transformers.TrainingArguments(
        "exp",
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
    )
    transformers.Trainer(model, arguments, collate, SAMPLES).train()


def milliseconds_a_step() -> float:
    begun_at.clear()
    globals()[f"fit_with_{sys.argv[1]}"](Timed())
    timed = begun_at[UNTIMED_STEPS:]
    return 1000 * (timed[-1] - timed[0]) / (len(timed) - 1)
