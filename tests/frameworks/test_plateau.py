"""A Lightning fit keeps its learning rates, whichever checkpoint it goes on from."""

import lightning.pytorch as pl
import pytest
import torch

from clusterrun.probe.frameworks.integration import Integration
from tests.frameworks.in_process import Module, attempt, fit


class OnAPlateau(Module):
    """What it monitors only rises, so each update but the first lowers the rate."""

    def __init__(self, interval, frequency, fails_at=None):
        super().__init__(fails_at)
        self.register_buffer("validations", torch.tensor(0))
        self.register_buffer("epoch_ends", torch.tensor(0))
        self._schedule = {"interval": interval, "frequency": frequency, "monitor": f"each {interval}"}

    def training_step(self, batch, batch_idx):
        self.log("each step", float(self.global_step))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("each epoch", float(self.global_step))
        self.validations += 1

    def on_train_epoch_end(self):
        self.epoch_ends += 1

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.9)
        return [optimizer], [{"scheduler": self.plateau, **self._schedule}]

    def outcome(self):
        return {name: value.tolist() for name, value in self.state_dict().items()}, self.plateau.state_dict()


# ModelCheckpoint's options, the Trainer's, and the step that fails. An epoch has four steps.
SAVES = {
    "at an epoch's end": ({}, {}, 10),
    "after an epoch's validation": ({"save_on_train_epoch_end": False}, {}, 10),
    "after a validation in mid-epoch": ({}, {"val_check_interval": 2}, 7),
    "after an epoch's last step": ({"every_n_train_steps": 4}, {}, 10),
    "after a step in mid-epoch": ({"every_n_train_steps": 3}, {}, 8),
    "before a validation in mid-epoch": ({"every_n_train_steps": 3}, {"val_check_interval": 3}, 5),
    "before the epoch's only validation, which a rescue follows": (
        {"every_n_train_steps": 7},
        {"val_check_interval": 3},
        8,
    ),
}
# The scheduler's interval and frequency, and how the fit's 16 steps are asked for.
SCHEDULES = (
    (("epoch", 1), {"max_epochs": 4}),
    (("epoch", 2), {"max_epochs": -1, "max_steps": 16}),
    (("step", 1), {"max_epochs": 4}),
)


@pytest.mark.parametrize("is_rescued", [False, True], ids=["killed", "rescued"])
@pytest.mark.parametrize("saves", SAVES)
def test_no_update_validation_or_epochs_end_is_left_out_or_repeated(tmp_path, monkeypatch, saves, is_rescued):
    saving, options, fails_at = SAVES[saves]
    if not is_rescued:
        monkeypatch.setattr(Integration, "_rescue_after", lambda *_: None)

    def outcome(folder, schedule, end, faults):
        for number, step in enumerate(faults, start=1):
            module = OnAPlateau(*schedule, fails_at=step)
            with attempt(number, folder) as notes:
                fit(module, folder, callbacks=[pl.callbacks.ModelCheckpoint(folder / "exp", **saving)], **options | end)
        assert (len(module.batches) < 16) == (number > 1)  # it did not just start over
        return module.outcome(), notes

    for number, case in enumerate(SCHEDULES):
        undisturbed = outcome(tmp_path / f"undisturbed-{number}", *case, [None])
        assert outcome(tmp_path / f"resumed-{number}", *case, [fails_at, None]) == undisturbed, case
