"""An ordinary Lightning program, which tells spoken words apart."""

from __future__ import annotations

import argparse

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from clusterrun.jobs.clips import ClipClassifier, Clips
from clusterrun.jobs.words import find_words


class Words(pl.LightningModule):  # type: ignore[misc]
    def __init__(self, words: int) -> None:
        super().__init__()
        self.model = ClipClassifier(words)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        clips, words = batch
        return F.cross_entropy(self.model(clips), words)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        clips, words = batch
        self.log("accuracy", (self.model(clips).argmax(dim=1) == words).float().mean(), sync_dist=True)

    def on_validation_end(self) -> None:
        if not self.trainer.sanity_checking:
            self.print(
                f"epoch {self.current_epoch + 1}, held-out accuracy {self.trainer.callback_metrics['accuracy']:.1%}"
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.003)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="bundled", help="a folder of spoken words, or 'bundled'")
    parser.add_argument("--out", default="exp")
    parser.add_argument("--ckpt_path", help="the checkpoint to resume from")
    parser.add_argument("--gpus", type=int, default=0, help="on each node; 0 trains on the CPU")
    defaults = {"batch_size": 16, "accumulate_grad_batches": 1, "epochs": 10, "workers": 0, "nodes": 1, "ranks": 1}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    pl.seed_everything(0)
    corpus = find_words(options.data)
    callbacks = [pl.callbacks.ModelCheckpoint(options.out)]
    trainer = pl.Trainer(
        accelerator="gpu" if options.gpus else "cpu",
        num_nodes=options.nodes,
        devices=options.ranks // options.nodes,
        max_epochs=options.epochs,
        accumulate_grad_batches=options.accumulate_grad_batches,
        callbacks=callbacks,
        default_root_dir=options.out,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Words(len(corpus.words)),
        DataLoader(Clips(corpus.train, corpus.words), options.batch_size, shuffle=True, num_workers=options.workers),
        DataLoader(Clips(corpus.test, corpus.words), options.batch_size),
        ckpt_path=options.ckpt_path,
    )


if __name__ == "__main__":
    main()
