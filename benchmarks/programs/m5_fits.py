"""Fits of M5 that tell when each step begins. The program's arguments name the framework and the batch size."""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from clusterrun.jobs.m5.train import M5, Clips
from clusterrun.jobs.words import find_words

BATCH = int(sys.argv[2])
DISTINCT_CLIPS = 512

corpus = find_words("bundled")
clips = Clips(corpus.train, corpus.words, training=True)
CLIPS = [clips[n % len(clips)] for n in range(DISTINCT_CLIPS)]


class Timed(torch.nn.Module):
    def __init__(self, step_begins: Callable[[], object]) -> None:
        super().__init__()
        self.step_begins = step_begins
        self.network = M5(len(corpus.words))

    def forward(self, clips: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        self.step_begins()
        return {"loss": F.cross_entropy(self.network(clips), labels)}


def fit_with_speechbrain(model: Timed, samples: list) -> None:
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
    brain.fit(counter, samples, train_loader_kwargs={"batch_size": BATCH})


def fit_with_lightning(model: Timed, samples: list) -> None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, **quiet).fit(module, DataLoader(samples, BATCH))


def fit_with_trainer(model: Timed, samples: list) -> None:
    import transformers

    def collate(batch):
        return dict(zip(("clips", "labels"), torch.utils.data.default_collate(batch), strict=True))

    arguments = transformers.TrainingArguments(
        "exp",
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
    )
    transformers.Trainer(model, arguments, collate, samples).train()


def fit(steps: int, step_begins: Callable[[], object]) -> None:
    """One epoch, with at least so many steps on each of two ranks."""
    samples = [CLIPS[n % len(CLIPS)] for n in range(2 * BATCH * steps)]
    globals()[f"fit_with_{sys.argv[1]}"](Timed(step_begins), samples)
