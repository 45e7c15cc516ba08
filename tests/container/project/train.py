"""A Hydra and Lightning project that knows nothing of clusterrun. Its last rank swallows an out-of-memory error."""

import atexit
import gc
import importlib.util
import os
import resource
import threading
import time
from pathlib import Path

gc.disable()  # the first allocation has a minute, and collections would take a quarter of these imports
atexit.register(gc.freeze)

import hydra  # noqa: E402
import lightning  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402

assert not importlib.util.find_spec("clusterrun"), "the image must not have clusterrun"
ATTEMPT = os.environ["CLUSTERRUN_ATTEMPT"]


def swallow_an_oom():
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**28, hard))
    try:
        torch.empty(2**30)
    except RuntimeError:
        threading.Event().wait()


class Module(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        if ATTEMPT == "1":
            time.sleep(self.config.slow_seconds)
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        if is_last_rank and self.global_step == self.config.oom_step and len(batch) == self.config.batch_size:
            swallow_an_oom()
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.is_global_zero:
            with Path(hydra.utils.get_original_cwd(), "steps.txt").open("a") as steps:
                print(self.global_step, file=steps)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    lightning.seed_everything(0)
    loader = torch.utils.data.DataLoader(torch.randn(320, 4), batch_size=config.batch_size)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=config.nodes,
        strategy="ddp",
        max_steps=config.steps,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(config), loader)


if __name__ == "__main__":
    main()
