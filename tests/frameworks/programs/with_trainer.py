import sys
from pathlib import Path

import toy  # isort: skip
import torch
import transformers


class AtTheEpochsEnd(transformers.TrainerCallback):
    def on_epoch_end(self, *_, **__):
        toy.LEDGER.epoch_ends()


class Pretrained(transformers.PreTrainedModel):
    """Such a model has its own way of saving, which asks which rank this is."""

    config_class = transformers.PretrainedConfig

    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        self.inner = toy.Model()
        if hasattr(self, "get_expanded_tied_weights_keys"):
            self.all_tied_weights_keys = {}

    def forward(self, labels):
        return self.inner(labels)


arguments = transformers.TrainingArguments(
    toy.output_folder(),
    per_device_train_batch_size=int(sys.argv[1]) if sys.argv[1:] else toy.BATCH,
    gradient_accumulation_steps=int(sys.argv[2]) if sys.argv[2:] else toy.ACCUMULATION,
    per_device_eval_batch_size=toy.BATCH,
    num_train_epochs=toy.EPOCHS,
    dataloader_num_workers=toy.OPTIONS.get("workers", 0),
    max_grad_norm=0.5,
    use_cpu=toy.DEVICE == "cpu",
    disable_tqdm=True,
    report_to=[],
    **{"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2, "metric_for_best_model": "loss"}
    | toy.OPTIONS.get("settings", {}),
)
model = Pretrained() if toy.RANKS > 1 else toy.Model()
toy.LEDGER.optimizer = optimizer = toy.optimizer_for(model.parameters())
trainer = transformers.Trainer(
    model,
    arguments,
    lambda samples: {"labels": torch.tensor(samples)},
    toy.TRAIN,
    toy.HELD_OUT,
    callbacks=[AtTheEpochsEnd()],
    optimizers=(optimizer, None if toy.OPTIONS.get("linear") else toy.plateau_for(optimizer)),
)
trainer.train()
state = trainer.state
evaluations = [entry["step"] for entry in state.log_history if "eval_loss" in entry]
toy.report(model, best=[Path(state.best_model_checkpoint).name, state.best_metric], evaluations=evaluations)
