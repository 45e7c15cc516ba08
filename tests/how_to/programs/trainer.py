"""A program for the Trainer, which also reports to W&B. Its first attempt runs out of memory in the sixth step."""

import os

import torch
import transformers


class Model(torch.nn.Linear):
    def forward(self, labels):
        if trainer.state.global_step == 5 and os.environ["CLUSTERRUN_ATTEMPT"] == "1":
            torch.empty(2**60, dtype=torch.uint8)
        return {"loss": super().forward(labels).square().mean()}


parser = transformers.HfArgumentParser(transformers.TrainingArguments)
parser.set_defaults(output_dir="exp", use_cpu=True, logging_steps=1, disable_tqdm=True)
(arguments,) = parser.parse_args_into_dataclasses()
arguments.report_to.append("wandb")
trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=[{"labels": row} for row in torch.rand(32, 2)])
trainer.train()
