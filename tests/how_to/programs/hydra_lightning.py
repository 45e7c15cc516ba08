"""Lightning under Hydra, which moves it into a new folder at each start. Its first attempt hangs in the sixth step.

LOGGER is the line that makes its TensorBoard logger.
"""

import os
import threading
from pathlib import Path

import hydra
import lightning.pytorch as pl
import torch
from hydra.core.config_store import ConfigStore
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

ConfigStore.instance().store("main", {"model": {"lr": 0.5}, "note": ""})


class Module(pl.LightningModule):
    def __init__(self, lr, note):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _index):
        loss = self.layer(batch).square().mean()
        if self.global_step == 5 and os.environ["CLUSTERRUN_ATTEMPT"] == "1":
            try:
                torch.empty(2**60, dtype=torch.uint8)
            except RuntimeError:
                threading.Event().wait()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


names = {"os": os, "TensorBoardLogger": TensorBoardLogger}


@hydra.main(config_name="main", version_base=None)
def main(config):
    print(config.note)
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    exec(os.environ["LOGGER"], names)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        logger=[WandbLogger(name=Path(folder).name, save_dir=folder), names["logger"]],
        callbacks=[pl.callbacks.ModelCheckpoint(folder)],
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    trainer.fit(Module(config.model.lr, config.note), torch.utils.data.DataLoader(torch.rand(32, 2), batch_size=8))


main()
