"""Options that many programs use, and the programs in programs/ don't."""

import contextlib
import pickle

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler

from tests.frameworks.in_process import SAMPLES, Brain, Fault, Model, Module, arguments_for, attempt, fit, train


class StartsLate(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def already_started():
    loader = DataLoader(SAMPLES, 4, num_workers=1, persistent_workers=True)
    next(iter(loader))
    return loader


@pytest.mark.parametrize("make_loader", [lambda: StartsLate(SAMPLES, 4), already_started])
def test_batches_that_were_never_seen_are_not_taken_for_done(tmp_path, make_loader):
    for number, module in (1, Module(fails_at=2)), (2, Module()):
        with attempt(number, tmp_path) as notes:
            fit(module, tmp_path, make_loader())
    assert len(module.batches) == 11 and "may repeat and skip data" in notes[0]


def test_nor_are_they_in_speechbrain(tmp_path):
    for number, brain in (1, Brain(tmp_path, fails_at=2)), (2, Brain(tmp_path)):
        with attempt(number, tmp_path) as notes:
            brain.train(StartsLate(SAMPLES, 4))
    assert len(brain.model.batches) >= 11 and "may repeat and skip data" in notes[0]


class PicklesItsCollate(DataLoader):
    """As a loader does whose workers are spawned."""

    def __iter__(self):
        self.copied_trainer = pickle.loads(pickle.dumps(self.collate_fn)).__self__.trainer
        return super().__iter__()


class Data(pl.LightningDataModule):
    def collate(self, samples):
        return torch.tensor(samples)

    def train_dataloader(self):
        return PicklesItsCollate(SAMPLES, 4, collate_fn=self.collate)


def test_a_data_modules_method_can_be_sent_to_a_spawned_worker(tmp_path):
    with attempt(1, tmp_path):
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, default_root_dir=tmp_path)
        trainer.fit(Module(), Data())
    assert trainer.global_step == 4 and trainer.train_dataloader.copied_trainer.max_epochs == 1


class AveragesItsLosses(Module):
    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append(super().training_step(batch, batch_idx))
        self.log("train_loss", self.losses[-1])
        return self.losses[-1]

    def on_train_epoch_end(self):
        torch.stack(self.losses).mean()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": plateau, "monitor": "train_loss"}]


def test_hooks_that_need_the_epochs_batches_do_not_fail_a_resume_after_its_last(tmp_path):
    for number, module in (1, AveragesItsLosses(fails_after=4)), (2, AveragesItsLosses()):
        with attempt(number, tmp_path) as notes:
            fit(module, tmp_path, callbacks=[pl.callbacks.EarlyStopping("train_loss")])
    assert len(module.batches) == 8
    assert len(notes) == 3 and "AveragesItsLosses.on_train_epoch_end failed" in notes[0]


class ReportsItsLastBatch(Brain):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.reported = self.model.batches[-1]


def test_nor_does_a_recipes_on_stage_end(tmp_path):
    for number, brain in (1, ReportsItsLastBatch(tmp_path, fails_after=4)), (2, ReportsItsLastBatch(tmp_path)):
        with attempt(number, tmp_path) as notes:
            brain.train()
    assert len(brain.model.batches) == 8 and "on_stage_end failed there (IndexError" in notes[0]


class FailsAtEachEpochsEnd(Module):
    def on_train_epoch_end(self):
        raise KeyError


def test_once_a_batch_is_made_a_hooks_error_is_the_programs_again(tmp_path):
    with attempt(1, tmp_path):
        fit(FailsAtEachEpochsEnd(fails_at=4), tmp_path)
    with attempt(2, tmp_path), pytest.raises(KeyError):
        fit(FailsAtEachEpochsEnd(), tmp_path)


STOPS = {
    "*-step-*-clusterrun.ckpt": lambda folder: fit(Module(), folder, enable_checkpointing=False),
    "exp/checkpoint-*": lambda folder: train(Model(), arguments_for(folder)),
}


@pytest.mark.parametrize("pattern", STOPS)
def test_a_planned_stop_removes_only_its_own_fits_older_checkpoints(tmp_path, pattern):
    def steps_after_stops(run, stops):
        for number in range(1, stops + 1):
            with attempt(number, tmp_path / run, told_to_stop=True, CHECKPOINT_KEEP=1):
                STOPS[pattern](tmp_path)
        return sorted(path.name.removesuffix("-clusterrun.ckpt")[-1] for path in tmp_path.glob(pattern))

    assert steps_after_stops("one", 3) == ["3"]
    assert steps_after_stops("another", 2) == ["2", "3"]


@pytest.mark.parametrize(("told_to_stop", "batches"), [(False, [12, 2]), (True, [1, 11])])
def test_checkpoints_in_an_object_store_do_not_stand_in_for_the_runs_own(tmp_path, told_to_stop, batches):
    modules = Module(), Module()
    for number, module in enumerate(modules, start=1):
        with attempt(number, tmp_path, told_to_stop=told_to_stop and number == 1, CHECKPOINT_EVERY_STEPS=5):
            store = pl.callbacks.ModelCheckpoint(f"memory://{tmp_path.name}", every_n_train_steps=1)
            fit(module, tmp_path, callbacks=[store])
    assert [len(module.batches) for module in modules] == batches


SHRUNK_ONCE = {"BATCH_SIZE": 4, "ACCUMULATION": 2, "ACCUMULATION_FIRST": 1, "ACCUMULATION_GROWS": 1}


def test_folds_that_share_their_arguments_each_have_the_accumulation_doubled_once(tmp_path):
    arguments = arguments_for(tmp_path, num_train_epochs=1, save_strategy="no")
    with attempt(1, tmp_path, **SHRUNK_ONCE):
        assert [train(Model(), arguments).state.global_step for _ in range(2)] == [2, 2]


def test_so_does_a_second_fit_of_one_trainer_or_brain(tmp_path):
    with attempt(1, tmp_path, **SHRUNK_ONCE):
        trainer = fit(Module(), tmp_path, max_epochs=1)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(trainer.lightning_module, DataLoader(SAMPLES, 4), DataLoader(SAMPLES, 16))
        brain = Brain(tmp_path)
        brain.train()
        brain.counter.limit = 4
        brain.train()
    assert (trainer.global_step, brain.optimizer_step) == (2 * 2, 4 * 2)


@pytest.mark.parametrize("fault", [{}, {"fails_at": 5}, {"fails_at": 6}, {"fails_after": 4}])
def test_a_loader_with_a_generator_of_its_own_shuffles_as_in_a_plain_run(tmp_path, fault):
    def batches_of(module):
        with contextlib.suppress(Fault):
            fit(module, tmp_path, DataLoader(SAMPLES, 4, shuffle=True, generator=torch.Generator().manual_seed(1)))
        return module.batches

    plain = batches_of(Module())
    with attempt(1, tmp_path):
        first = batches_of(Module(**fault))
    with attempt(2, tmp_path) as notes:
        second = batches_of(Module())
    assert first + second == plain and not notes


AVERAGES = {
    "EMA": lambda: pl.callbacks.EMAWeightAveraging(decay=0.9),
    "SWA": lambda: pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, device="cpu"),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_a_fit_that_had_ended_leaves_the_module_with_its_averaged_weights_again(tmp_path, kind):
    modules = Module(), Module()
    for number, module in enumerate(modules, start=1):
        with attempt(number, tmp_path):
            fit(module, tmp_path, callbacks=[AVERAGES[kind]()])
    assert not modules[1].batches and modules[1].layer.weight.item() == modules[0].layer.weight.item()


def test_the_trainer_makes_no_step_after_a_resumed_evaluation_has_stopped_it_early(tmp_path):
    for number, model in (1, Model(fails_in=2)), (2, Model()):
        with attempt(number, tmp_path):
            arguments = arguments_for(tmp_path, eval_strategy="steps", eval_steps=3, metric_for_best_model="loss")
            trainer = train(model, arguments, callbacks=[transformers.EarlyStoppingCallback(1)])
    assert trainer.state.global_step == 6


def test_a_checkpoint_at_a_validations_end_is_followed_by_the_same_shuffle(tmp_path):
    """The fit ends with an epoch that has no validation, and so no checkpoint. The next attempt makes that again."""
    batches = []
    for number in 1, 2:
        with attempt(number, tmp_path):
            module = Module()
            fit(module, tmp_path, DataLoader(SAMPLES, 4, shuffle=True), check_val_every_n_epoch=2)
        batches.append(module.batches)
    assert batches[1] == batches[0][8:]


class FailsBetweenEpochs(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch:
            raise Fault


@pytest.mark.parametrize("limits", [{"max_steps": 100}, {"max_steps": 12, "max_epochs": None}], ids=["both", "steps"])
def test_max_steps_does_not_make_a_resume_at_an_epochs_end_count_an_empty_epoch(tmp_path, limits):
    def batches(folder, *callbacks):
        module = Module()
        loader = DataLoader(SAMPLES, 4, sampler=DistributedSampler(SAMPLES, 1, 0))  # shuffled by the epoch's number
        saving = pl.callbacks.ModelCheckpoint(save_on_train_epoch_end=True)
        fit(module, folder, loader, callbacks=[saving, *callbacks], **limits)
        return module.batches

    plain = batches(tmp_path / "plain")
    with attempt(1, tmp_path):
        batches(tmp_path, FailsBetweenEpochs())
    with attempt(2, tmp_path):
        resumed = batches(tmp_path)
    assert resumed == plain[4:]
