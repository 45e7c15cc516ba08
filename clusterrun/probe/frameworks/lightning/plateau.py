"""Keeps `ReduceLROnPlateau` in step across a resume.

Lightning updates it after the hooks in which checkpoints are saved, from a logged value that no checkpoint holds. Left
to itself, a resumed fit misses that update, and so trains on at another learning rate, or fails for lack of the value.
"""

from __future__ import annotations

from typing import Any

import torch


class Plateaus:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._monitored: dict[str, float] = {}

    def place(self, *, in_every_step: bool) -> dict[str, Any]:
        """For a checkpoint. Reading a value waits for the GPU, so `in_every_step` reads only what Lightning does."""
        for config in self._trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and (config.interval == "step" or not in_every_step):
                value = self._logged.get(config.monitor)
                if value is not None:
                    self._monitored[config.monitor] = float(value)
        fit_loop = self._trainer.fit_loop
        epochs = fit_loop.epoch_progress.current
        is_due = epochs.processed > epochs.completed and fit_loop.epoch_loop._num_ready_batches_reached()
        return {"monitored": dict(self._monitored), "plateau_is_due": bool(is_due)}

    def go_on(self, place: dict[str, Any]) -> None:
        """Before the loop begins. An update is due where the checkpoint is from `on_train_epoch_end`."""
        self._monitored = dict(place.get("monitored", {}))
        for name, value in self._monitored.items():
            self._logged.setdefault(name, torch.tensor(value, dtype=torch.float64))
        if place.get("plateau_is_due"):
            self._trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    @property
    def _logged(self) -> dict[str, Any]:
        """Not `trainer.callback_metrics`, which may start a collective."""
        logged: dict[str, Any] = self._trainer._logger_connector._callback_metrics
        return logged
