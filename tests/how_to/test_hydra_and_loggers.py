"""The manual's examples for Hydra, W&B and TensorBoard, with the real libraries: two attempts, one experiment."""

import pytest
import yaml

from tests.how_to.examples import submit_example
from tests.support.loggers import offline_runs, offline_wandb, tensorboard_curves
from tests.support.manual import code_blocks
from tests.support.user import DONE, story

TWELVE_STEPS = list(range(1, 13))


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name, value in offline_wandb(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def finish_after_one_shrink(run):
    status = run.finish("completed")
    assert story(status) == [("out_of_memory", [0], "shrink"), DONE]
    return status


def one_wandb_run(user, status):
    """What each of the two attempts logged."""
    first, second = offline_runs(user.folder)
    assert second.id == first.id
    assert second.resumes
    assert f"W&B: this attempt goes on with the run {first.id}." in status["attempts"][1]["notes"]
    return first, second


def test_a_loop_under_hydra_resumes_in_the_runs_folder(user, monkeypatch):
    monkeypatch.setenv("WRITER", code_blocks("TensorBoard", "python")[0])
    run = submit_example(user, code_blocks("Hydra")[1], "hydra_loop", local=True)
    status = finish_after_one_shrink(run)

    assert status["attempts"][1]["resumed_from"].endswith(f"outputs/{status['id']}/step=4.ckpt")
    first, second = one_wandb_run(user, status)
    assert (first.values("step"), second.values("step")) == (TWELVE_STEPS[:6], TWELVE_STEPS[4:])
    assert tensorboard_curves(user.folder / "runs", "loss") == {status["id"]: TWELVE_STEPS}


@pytest.mark.exhaustive
def test_lightning_under_hydra_goes_on_in_a_new_folder(user, monkeypatch):
    monkeypatch.setenv("LOGGER", code_blocks("TensorBoard", "python")[1])
    run = submit_example(user, code_blocks("Hydra")[0], "hydra_lightning", "watchdog.step_timeout=3s", local=True)
    status = finish_after_one_shrink(run)

    assert "lr-0.01" in run.log()
    assert len(list(user.folder.glob("outputs/*/*/.hydra"))) == 2
    steps_from_zero = list(range(12))
    first, second = one_wandb_run(user, status)
    assert first.values("trainer/global_step") + second.values("trainer/global_step") == steps_from_zero
    assert tensorboard_curves(user.folder / "runs", "loss") == {f"lightning_logs/{status['id']}": steps_from_zero}


def test_the_trainer_draws_one_curve_in_each_logger(user):
    (example,) = code_blocks("TensorBoard")
    status = finish_after_one_shrink(submit_example(user, example, "trainer", local=True))

    rows = [row for run in one_wandb_run(user, status) for row in run.history if "train/loss" in row]
    assert [row["train/global_step"] for row in rows] == TWELVE_STEPS
    assert tensorboard_curves(user.folder / "runs", "train/loss") == {status["id"]: TWELVE_STEPS}


def test_the_variable_that_asks_for_a_new_wandb_run_each_time(user):
    (example,) = code_blocks("W&B")
    (user.folder / "train.py").write_text("import wandb\nwandb.init()\nraise SystemExit(1)")
    run = user.submit(local=True, **yaml.safe_load(example))
    run.finish("failed")
    user.cli("resume", run.path)
    run.finish("failed")
    assert len({each.id for each in offline_runs(user.folder)}) == 2
