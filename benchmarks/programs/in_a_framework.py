"""An ordinary program in the framework that its first argument names. It knows nothing of clusterrun.

It saves after each epoch and resumes from there, in its framework's usual way.
"""

import argparse
from datetime import timedelta
from pathlib import Path

import events
import torch
import torch.distributed as dist
from faulty import Faulty
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

BATCH = 8
STEPS_AN_EPOCH = events.SCENARIO["save_every"]
EPOCHS = 1 + events.LAST_STEP // STEPS_AN_EPOCH
SAMPLES = list(torch.randn(2 * BATCH * STEPS_AN_EPOCH, 8, generator=torch.Generator().manual_seed(0)))

parser = argparse.ArgumentParser()
parser.add_argument("framework", choices=["speechbrain", "lightning", "trainer"])
parser.add_argument("--group-timeout", type=float)
parser.add_argument("--heartbeat", action="store_true", help="to ft_launcher")
options = parser.parse_args()


class Model(torch.nn.Module):
    """It counts its steps in a buffer, so the count goes back with whichever checkpoint is loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.faulty = Faulty()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        step = int(self.steps) + 1
        events.record("forward", step)
        return {"loss": self.faulty(x, step, BATCH // len(x))}


model = Model()
if options.heartbeat:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()


def after_each_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    model.steps += 1
    events.record("step", int(model.steps))
    if options.heartbeat:
        monitor.send_heartbeat()
    if options.group_timeout:  # only now, so that it can't cut a slow start short
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        set_timeout(timedelta(seconds=options.group_timeout))


def with_speechbrain() -> None:
    import speechbrain as sb

    class Brain(sb.Brain):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch)["loss"]

        def compute_objectives(self, loss, batch, stage):
            return loss

        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.checkpointer.save_and_keep_only()

    dist.init_process_group("gloo")
    counter = sb.utils.epoch_loop.EpochCounter(EPOCHS)
    checkpointer = sb.utils.checkpoints.Checkpointer("exp", {"model": model, "counter": counter})
    settings = {"device": "cpu", "distributed_backend": "gloo", "noprogressbar": True}
    brain = Brain({"model": model}, torch.optim.AdamW, {}, settings, checkpointer)
    brain.fit(counter, SAMPLES, train_loader_kwargs={"batch_size": BATCH})


def with_lightning() -> None:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    saving = pl.callbacks.ModelCheckpoint("exp", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", devices=2, max_epochs=EPOCHS, callbacks=[saving], **quiet)
    last = Path("exp/last.ckpt")
    trainer.fit(module, DataLoader(SAMPLES, BATCH), ckpt_path=last if last.exists() else None)


def with_trainer() -> None:
    import transformers

    arguments = transformers.TrainingArguments(
        "exp",
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="epoch",
    )
    trainer = transformers.Trainer(model, arguments, lambda samples: {"x": torch.stack(samples)}, SAMPLES)
    trainer.train(resume_from_checkpoint=any(Path("exp").glob("checkpoint-*")))


register_optimizer_step_post_hook(after_each_step)
{"speechbrain": with_speechbrain, "lightning": with_lightning, "trainer": with_trainer}[options.framework]()
