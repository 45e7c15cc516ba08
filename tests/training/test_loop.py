"""Loop in one plain process: its ways in and out, and the mistakes that it names."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

from clusterrun.probe.agent import shared_agent
from clusterrun.probe.program import PLANNED_STOP_STATUS
from clusterrun.probe.settings import TrainingSettings
from clusterrun.training import CheckpointError, Loop, UnfinishedStep
from clusterrun.training.data.loading import moved
from clusterrun.training.ddp.group import choose_device
from clusterrun.watchdog.attempt.ports import reserved_port
from tests.training.ranks import Ranks, run, wait_until

DATA = torch.arange(24.0).view(12, 2) / 24


@pytest.fixture
def training(tmp_path):
    @contextlib.contextmanager
    def start(net=None, **options):
        with Loop(2, accumulation=2, checkpoint_dir=tmp_path, device="cpu", **options) as loop:
            torch.manual_seed(0)
            model = loop.ddp(net or nn.Linear(2, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            loop.track(model=model, optimizer=optimizer)
            yield loop, model, optimizer

    return start


def take(step, model, optimizer):
    for x in step:
        step.backward(model(x).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    return step.number


def newest(folder):
    return torch.load(max(folder.glob("step-*.pt")), weights_only=True)


def test_steps_count_on_across_epochs_and_the_last_is_saved_for_plain_torch(training, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    with training() as (loop, model, optimizer):
        seen = [(take(step, model, optimizer), step.epoch, step.ends_epoch) for step in loop.steps(DATA[:7], epochs=2)]
    assert seen == [(1, 0, False), (2, 0, True), (3, 1, False), (4, 1, True)]
    fresh = nn.Linear(2, 1)
    fresh.load_state_dict(newest(tmp_path)["state"]["model"])
    assert torch.equal(fresh.weight, model.module.weight)
    assert not dist.is_initialized() and signal.getsignal(signal.SIGTERM) == handler


def test_max_steps_holds_across_a_resume(training):
    for limit, expected in (4, [1, 2, 3, 4]), (4, []), (7, [5, 6, 7]):
        with training() as (loop, model, optimizer):
            assert [take(step, model, optimizer) for step in loop.steps(DATA, max_steps=limit)] == expected


def test_break_saves_the_last_step_that_was_taken(training, tmp_path, capsys):
    with training() as (loop, model, optimizer):
        for step in loop.steps(DATA, epochs=9):
            if step.number == 3:
                break
            take(step, model, optimizer)
    assert newest(tmp_path)["step"] == 2
    with training() as (loop, model, optimizer):
        for step in loop.steps(DATA, epochs=9):
            if take(step, model, optimizer) == 5:
                break
    assert newest(tmp_path)["step"] == 5
    with training() as (loop, model, optimizer):
        assert [take(step, model, optimizer) for step in loop.steps(DATA, epochs=2)] == [6]
    assert "had left loop.steps with `break`" in capsys.readouterr().err


def test_several_calls_of_steps_resume_in_the_right_one(training):
    taken = []

    def attempt(fails_at):
        with training() as (loop, model, optimizer):
            for stage in "abc":
                for step in loop.steps(DATA):
                    if step.number == fails_at:
                        raise KeyboardInterrupt
                    taken.append(f"{stage}{take(step, model, optimizer)}")

    for number in 4, 6:
        with pytest.raises(KeyboardInterrupt):
            attempt(number)
    attempt(None)
    assert taken == ["a1", "a2", "a3", "b4", "b5", "b6", "c7", "c8", "c9"]


def test_a_scheduler_may_be_made_late_and_give_numpy_numbers(training):
    rates = []
    for limit in 2, 4:
        with training() as (loop, model, optimizer):
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.float64(0.5) ** step)
            loop.track(scheduler=scheduler)
            for step in loop.steps(DATA, max_steps=limit):
                rates.append(optimizer.param_groups[0]["lr"])
                take(step, model, optimizer)
                scheduler.step()
    assert rates == [0.1, 0.05, 0.025, 0.0125]


def test_a_rescue_holds_the_scheduler_and_the_scaler_as_they_were_at_the_commit(training, tmp_path):
    with pytest.raises(ZeroDivisionError), training() as (loop, model, optimizer):
        scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), torch.amp.GradScaler("cpu", 8.0)
        loop.track(scheduler=scheduler, scaler=scaler)
        for step in loop.steps(DATA):
            for x in step:
                step.backward(scaler.scale(model(x).mean() * (1 if step.number == 1 else torch.inf)))
            scaler.step(optimizer)  # skips the optimizer from step 2 on
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            1 / (3 - step.number)
    saved = newest(tmp_path)
    state = saved["state"]
    assert (saved["step"], state["scheduler"]["last_epoch"], state["scaler"]["scale"]) == (2, 2, 4.0)
    assert state["optimizer"]["param_groups"][0]["lr"] == 0.025


def swallow_an_error_in_forward(step, model):
    for _ in step:
        continue


def swallow_an_error_in_backward(step, model):
    for x in step:
        with contextlib.suppress(RuntimeError):
            step.backward(model(x).mean().detach())


def leave_the_step_part_way(step, model):
    for x in step:
        step.backward(model(x).mean())
        break


@pytest.mark.parametrize(
    "mistake", [swallow_an_error_in_forward, swallow_an_error_in_backward, leave_the_step_part_way]
)
def test_a_step_that_lost_a_micro_batch_is_never_applied(training, tmp_path, mistake):
    with pytest.raises(UnfinishedStep, match="Step 2 went on"), training() as (loop, model, optimizer):
        for step in loop.steps(DATA):
            if step.number == 1:
                take(step, model, optimizer)
                weight = model.module.weight.detach().clone()
            else:
                mistake(step, model)
                optimizer.step()
    assert torch.equal(newest(tmp_path)["state"]["model"]["weight"], weight)


def test_a_commit_before_the_optimizer_step_is_refused_and_not_saved(training, tmp_path):
    with pytest.raises(RuntimeError, match="Commit last"), training() as (loop, model, optimizer):
        for step in loop.steps(DATA):
            for x in step:
                step.backward(model(x).mean())
            step.commit()
            optimizer.step()
    assert not any(tmp_path.iterdir())


def test_a_step_may_be_left_out_by_all_ranks(training):
    with training() as (loop, model, _):
        for step in loop.steps(range(12), order="ascending", lengths=range(12)):
            if step.number == 3:
                seen = []
                for indices in step:
                    seen += indices.tolist()
                    step.backward(model(DATA[indices]).mean())
    assert seen == [8, 9, 10, 11]


def test_an_unused_parameter_is_reported_before_the_optimizer_steps(training, tmp_path):
    net = nn.Linear(2, 1)
    net.spare = nn.Parameter(torch.zeros(1))
    with pytest.raises(RuntimeError, match="find_unused_parameters"), training(net) as (loop, model, optimizer):
        for step in loop.steps(DATA):
            take(step, model, optimizer)
    assert not any(tmp_path.iterdir())


def test_state_that_could_not_be_loaded_is_refused_at_the_first_step(training):
    class Holder:
        def state_dict(self):
            return {"path": Path()}

        def load_state_dict(self, state):
            raise AssertionError

    with pytest.raises(TypeError, match=r"'holder' holds a pathlib"), training() as (loop, model, optimizer):
        loop.track(holder=Holder())
        for step in loop.steps(DATA):
            take(step, model, optimizer)
    assert step.number == 1


def test_a_checkpoint_of_another_program_is_never_passed_over(training, tmp_path, capsys):
    with training() as (loop, model, optimizer):
        for step in loop.steps(DATA, max_steps=1):
            take(step, model, optimizer)
    with pytest.raises(CheckpointError, match=r"'model' does not fit.*no checkpoint can"), training(nn.Linear(2, 5)):
        pass
    with pytest.raises(CheckpointError, match="tracks net instead"), Loop(2, checkpoint_dir=tmp_path) as loop:
        loop.track(net=nn.Linear(2, 1))
        next(loop.steps(DATA))
    with training() as (loop, model, optimizer):
        assert [take(step, model, optimizer) for step in loop.steps(DATA[:8])] == [2, 3]
    assert "has changed since the checkpoint (samples), so epoch 0 starts again" in capsys.readouterr().err


def test_a_model_that_is_not_tracked_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="a resume would lose it"), Loop(2, checkpoint_dir=tmp_path) as loop:
        loop.track(optimizer=torch.optim.SGD(loop.ddp(nn.Linear(2, 1)).parameters()))
        next(loop.steps(DATA))


def test_a_dataloader_is_refused_in_place_of_its_data_set():
    with pytest.raises(TypeError, match="not a DataLoader"), Loop(2) as loop:
        loop.steps(torch.utils.data.DataLoader(DATA))


def test_batches_of_any_shape_are_moved():
    batch = moved({"x": [DATA, (DATA, "text")], "packed": nn.utils.rnn.pack_sequence([DATA])}, torch.device("meta"))
    assert batch["x"][0].is_meta and batch["x"][1][0].is_meta and batch["x"][1][1] == "text"
    assert batch["packed"].data.is_meta and batch["packed"].batch_sizes.is_cpu


def test_the_job_overrules_the_script():
    script = TrainingSettings(32, 4, "global", Path("mine")).saving_every(10)
    job = {"CLUSTERRUN_CHECKPOINT_DIR": "run", "CLUSTERRUN_BATCH_SCOPE": "rank"}
    assert script.overruled_by({"BATCH_SIZE": "1"}) == script
    assert script.overruled_by(job) == TrainingSettings(32, 4, "global", Path("run"))
    job |= {"CLUSTERRUN_BATCH_SIZE": "8", "CLUSTERRUN_ACCUMULATION": "2", "CLUSTERRUN_CHECKPOINT_EVERY_SECONDS": "0.5"}
    assert script.overruled_by(job) == TrainingSettings(8, 2, "rank", Path("run"), every_seconds=0.5)


DEVICES = {  # asked for, seen, local rank, device
    "outside a run without a GPU": (None, 0, 1, "cpu"),
    "outside a run with GPUs": (None, 2, 1, "cuda:1"),
    "a job that asks for none leaves them alone": (0, 2, 1, "cpu"),
    "each rank takes its own": (4, 4, 3, "cuda:3"),
    "each rank sees only its own": (4, 1, 3, "cuda:0"),
}


@pytest.mark.parametrize("rule", DEVICES)
def test_the_device(rule):
    *situation, expected = DEVICES[rule]
    assert str(choose_device(*situation)) == expected


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a GPU")
def test_missing_gpus_fail_at_once(monkeypatch):
    monkeypatch.setenv("CLUSTERRUN_GPUS_PER_NODE", "4")
    with pytest.raises(RuntimeError, match=r"asks for 4 GPU\(s\) a node, but torch .* sees none"), Loop(2):
        pass


def test_the_process_group_takes_the_jobs_timeout(tmp_path):
    def main():
        with Loop(2):
            return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()

    assert run(main, 1, tmp_path, group_timeout_seconds=20_000) == [20_000]


def test_a_forked_child_still_dies_of_sigterm_and_its_parent_trains_on(tmp_path):
    def main():
        with Loop(2) as loop:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            return child.exitcode, [step.number for step in loop.steps(DATA[:4])]

    assert run(main, 1, tmp_path) == [(-signal.SIGTERM, [1, 2])]


@pytest.mark.parametrize("handler_is_set", ["before the loop", "for a moment"])
def test_only_a_sigterm_that_the_program_sends_to_its_own_handler_stops_nothing(tmp_path, handler_is_set):
    def main():
        shared_agent().open()  # as a worker has it, before the program's first line
        handled = []

        def handle(number, _frame):
            handled.append(number)

        if handler_is_set == "before the loop":
            signal.signal(signal.SIGTERM, handle)
        with Loop(2, checkpoint_dir=tmp_path / "checkpoints") as loop:
            model = nn.Linear(2, 1)
            loop.track(model=model)
            for step in loop.steps(DATA):
                if step.number == 2:
                    before = signal.getsignal(signal.SIGTERM)
                    if handler_is_set == "for a moment":
                        signal.signal(signal.SIGTERM, handle)
                    signal.raise_signal(signal.SIGTERM)
                    signal.signal(signal.SIGTERM, before)
                    assert handled == [signal.SIGTERM]
                    wait_until(lambda: loop._sigterm.received or loop._sigterm._own_sigterms)  # by the side thread
                if step.number == 5:
                    subprocess.run(["kill", "-TERM", str(os.getpid())], check=True)
                for x in step:
                    step.backward(model(x).mean())

    with Ranks(main, 1, tmp_path) as ranks:
        assert ranks.statuses() == [PLANNED_STOP_STATUS], ranks.log(0)
    assert [path.name for path in tmp_path.glob("checkpoints/*.pt")] == ["step-000000005.pt"]


def test_a_step_that_only_some_ranks_leave_out_is_an_error(tmp_path):
    def main():
        with Loop(2) as loop:
            model = loop.ddp(nn.Linear(2, 1))
            for step in loop.steps(DATA):
                for x in step if loop.rank == 0 else ():
                    step.backward(model(x).mean())

    with Ranks(main, 2, tmp_path) as ranks:
        assert ranks.statuses() == [1, 1]
        assert "Only 1 of 2 ranks left out step 1" in ranks.log(1)


def test_totals_work_in_inference_mode(tmp_path):
    def main():
        with Loop(2) as loop, torch.inference_mode():
            return loop.total(right=loop.rank + 1)

    assert run(main, 2, tmp_path) == [{"right": 3}] * 2


SCRIPT = """
import sys, torch
from clusterrun.training import Loop

torch.manual_seed(0)
data = torch.randn(21, 2)
with Loop(4, batch_scope="global", checkpoint_dir=sys.argv[1]) as loop:
    model = loop.ddp(torch.nn.Linear(2, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    loop.track(model=model, optimizer=optimizer)
    for step in loop.steps(data, epochs=2, num_workers=1):
        for x in step:
            step.backward(model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
"""


def test_one_script_trains_alike_under_plain_python_and_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with reserved_port() as port:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        for name, launcher in ("python", []), ("torchrun", torchrun):
            subprocess.run([sys.executable, *launcher, script, tmp_path / name], env=environment, check=True)
    alone, together = newest(tmp_path / "python"), newest(tmp_path / "torchrun")
    assert alone["step"] == together["step"] == 12
    torch.testing.assert_close(alone["state"]["model"], together["state"]["model"], rtol=0, atol=1e-6)
