"""A loop of one's own under Hydra. It saves every fourth step, and runs out of memory in the seventh if it is large.

WRITER is the line that makes its TensorBoard writer.
"""

import os
from pathlib import Path

import hydra
import torch
import wandb
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from torch.utils.tensorboard import SummaryWriter

ConfigStore.instance().store("main", {"batch_size": 1, "accumulation": 1, "ckpt_path": None, "lr": 0.1})


@hydra.main(config_name="main", version_base=None)
def main(config):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), config.lr)
    step = 0
    if config.ckpt_path:
        saved = torch.load(config.ckpt_path)
        model.load_state_dict(saved["model"])
        step = saved["step"]

    wandb.init(project="digits", config=OmegaConf.to_container(config))
    names = {"os": os, "SummaryWriter": SummaryWriter, "step": step}
    exec(os.environ["WRITER"], names)

    while step < 12:
        step += 1
        if step == 7 and config.batch_size == 32:
            torch.empty(2**60, dtype=torch.uint8)
        optimizer.zero_grad()
        for _ in range(config.accumulation):
            loss = model(torch.ones(config.batch_size, 2)).square().mean()
            loss.backward()
        optimizer.step()
        wandb.log({"step": step})
        names["writer"].add_scalar("loss", loss.item(), step)
        if step % 4 == 0:
            folder = Path(HydraConfig.get().runtime.output_dir)
            torch.save({"model": model.state_dict(), "step": step}, folder / f"step={step}.ckpt")


main()
