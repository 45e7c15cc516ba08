"""Sharded state can't be rescued, but its periodic checkpoints are whole."""

import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from clusterrun.probe.program import PLANNED_STOP_STATUS
from clusterrun.probe.rescue.committed_step import CommittedStep, NotRescuable
from clusterrun.training import Loop
from clusterrun.training.checkpoint import folder as checkpoint_folder
from clusterrun.training.checkpoint.safe_copy import safe_copy
from tests.training.experiment import Noisy, network
from tests.training.ranks import Ranks, run, wait_until

fsdp = pytest.importorskip("torch.distributed.fsdp")


def zero(loop):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = loop.ddp(network())
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)


def fully_sharded(loop):
    model = fsdp.fully_shard(network(), mesh=dist.device_mesh.init_device_mesh("cpu", (loop.world_size,)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def replicated(loop):
    model = loop.ddp(network())
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(build, folder, batch, fails_at=None, last="fill"):
    with Loop(batch, accumulation=8 // batch, checkpoint_dir=folder, checkpoint_every=3) as loop:
        model, optimizer = build(loop)
        loop.track(model=model, optimizer=optimizer)
        for step in loop.steps(Noisy(), epochs=2, last=last):
            if step.number == fails_at:
                raise InterruptedError
            for x, y, _ in step:
                step.backward(F.cross_entropy(model(x), y), weight=2 * len(x))
            optimizer.step()
            optimizer.zero_grad()
        return loop.resumed_step


@pytest.mark.parametrize("build", [zero, fully_sharded])
def test_it_says_so_and_resumes_from_the_periodic_checkpoint(tmp_path, build):
    if build is fully_sharded and not hasattr(fsdp, "fully_shard"):
        pytest.skip("this torch has no fully_shard")

    def main():
        dist.init_process_group("gloo")
        train(replicated, tmp_path / "replicated", 8)
        if build is fully_sharded:
            with pytest.raises(RuntimeError, match="equally many micro-batches"):
                train(build, None, 8, last="keep")
        with pytest.raises(InterruptedError):
            train(build, tmp_path / "sharded", 8, fails_at=6)
        return train(build, tmp_path / "sharded", 4)

    with Ranks(main, 2, tmp_path) as ranks:
        assert ranks.results() == [3, 3]
        assert "is sharded, so one rank can't rescue it" in ranks.slot(0).read("notes")
    ours, expected = (torch.load(tmp_path / name / "step-000000008.pt") for name in ("sharded", "replicated"))
    torch.testing.assert_close(ours["state"]["model"], expected["state"]["model"], rtol=0, atol=1e-5)


def test_after_sigterm_no_rank_leaves_while_rank_0_writes(tmp_path, monkeypatch):
    """A launcher would end the writer with it."""
    write, rescue = checkpoint_folder._write, CommittedStep.rescue
    writing, stayed, go_on = (tmp_path / name for name in ("writing", "stayed", "go-on"))

    def write_slowly(*arguments):
        writing.touch()
        wait_until(go_on.exists)
        write(*arguments)

    def rescue_during_the_write(committed):
        wait_until(writing.exists)
        try:
            rescue(committed)
        except NotRescuable:
            stayed.touch()
            raise

    def main():
        with Loop(8, checkpoint_dir=tmp_path / "checkpoints") as loop:
            model, optimizer = zero(loop)
            loop.track(model=model, optimizer=optimizer)
            for step in loop.steps(Noisy()):
                signal.raise_signal(signal.SIGTERM)
                for x, y, _ in step:
                    step.backward(F.cross_entropy(model(x), y))
                optimizer.step()

    monkeypatch.setattr(checkpoint_folder, "_write", write_slowly)
    monkeypatch.setattr(CommittedStep, "rescue", rescue_during_the_write)
    with Ranks(main, 2, tmp_path) as ranks:
        wait_until(lambda: stayed.exists() or ranks.processes[1].exitcode is not None)
        assert ranks.processes[1].exitcode is None
        go_on.touch()
        assert ranks.statuses() == [PLANNED_STOP_STATUS] * 2
    assert (tmp_path / "checkpoints/step-000000001.pt").exists()


def with_a_spare_parameter():
    model = network()
    model.spare = torch.nn.Parameter(torch.ones(4))
    return model


AWKWARD = {  # the model, its optimizer, and whether it is evaluated just before each save
    "an optimizer without state": (network, torch.optim.SGD, False),
    "a parameter that has had no gradient": (with_a_spare_parameter, torch.optim.AdamW, False),
    "an evaluation, which leaves the parameters gathered": (network, torch.optim.AdamW, True),
}


@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has no fully_shard")
@pytest.mark.parametrize("case", AWKWARD)
def test_a_resumed_run_equals_an_undisturbed_one(tmp_path, case):
    build, optimise, evaluates = AWKWARD[case]

    def train(folder, steps):
        with Loop(8, checkpoint_dir=tmp_path / folder) as loop:
            model = fsdp.fully_shard(build(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
            optimizer = optimise(model.parameters(), lr=0.01)
            loop.track(optimizer=optimizer, model=model)
            for step in loop.steps(Noisy(), max_steps=steps, last="fill"):
                for x, y, _ in step:
                    step.backward(F.cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
                if evaluates:
                    with torch.no_grad():
                        model(x)

    def main():
        dist.init_process_group("gloo")
        for folder, steps in ("undisturbed", 2), ("resumed", 1), ("resumed", 2):
            train(folder, steps)

    run(main, 2, tmp_path)
    ours, expected = (torch.load(tmp_path / name / "step-000000002.pt")["state"] for name in ("resumed", "undisturbed"))
    torch.testing.assert_close(ours["model"], expected["model"], rtol=0, atol=0)
    assert [tensor.shape for tensor in ours["model"].values()] == [each.shape for each in build().state_dict().values()]
    torch.testing.assert_close(ours["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)


def test_the_older_wrapper_with_a_rank_whose_shard_is_all_frozen(tmp_path):
    def train(folder, steps):
        with Loop(8, checkpoint_dir=tmp_path / folder, checkpoint_every=1) as loop:
            torch.manual_seed(0)
            layers = torch.nn.Sequential(torch.nn.Linear(32, 32).requires_grad_(False), torch.nn.Linear(32, 2))
            model = fsdp.FullyShardedDataParallel(layers, use_orig_params=True, device_id=torch.device("cpu"))
            optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
            loop.track(model=model, optimizer=optimizer)
            for step in loop.steps(torch.randn(64, 32), max_steps=steps):
                for x in step:
                    step.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()

    def main():
        dist.init_process_group("gloo")
        for folder, steps in ("undisturbed", 4), ("resumed", 2), ("resumed", 4):
            train(folder, steps)

    run(main, 2, tmp_path)
    ours, expected = (torch.load(tmp_path / name / "step-000000004.pt")["state"] for name in ("resumed", "undisturbed"))
    torch.testing.assert_close(ours["model"], expected["model"], rtol=0, atol=0)
    torch.testing.assert_close(ours["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch has no fully_shard")
def test_an_optimizer_across_a_sharded_module_and_another_is_refused_before_the_first_step(tmp_path):
    def main():
        with Loop(8, checkpoint_dir=tmp_path / "checkpoints") as loop:
            body, head = fully_sharded(loop)[0], torch.nn.Linear(2, 2)
            loop.track(body=body, head=head, optimizer=torch.optim.AdamW([*body.parameters(), *head.parameters()]))
            with pytest.raises(ValueError, match="one module that holds them all"):
                next(loop.steps(Noisy(), last="fill"))

    run(main, 2, tmp_path)


class Tagged(torch.Tensor):
    pass


class DTensor(torch.Tensor):
    pass


UNLOADABLE = {
    "a tensor of the program's own class": (torch.ones(1).as_subclass(Tagged), "weights_only"),
    "a set of objects, after one of numbers": ([{1}, {Tagged}], "weights_only"),
    "one rank's shard in an object of the program's own": (torch.ones(1).as_subclass(DTensor), "only a part"),
}


@pytest.mark.parametrize("case", UNLOADABLE)
def test_state_that_could_not_be_restored_is_refused_at_once(case):
    state, complaint = UNLOADABLE[case]
    with pytest.raises(TypeError, match=complaint):
        safe_copy({"average": state}, "ema", torch.Tensor.detach)
