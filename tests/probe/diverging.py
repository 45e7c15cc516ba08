"""diverging.py SCENARIO...: plain programs whose weights diverge, or only seem to. Each runs in a forked child."""

import copy
import io
import json
import math
import os
import pickle
import shutil
import signal
import sys
import threading
import warnings
import weakref
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

AGENT = sys._clusterrun_agent_1
DIVERGENCE = sys.modules["_clusterrun_probe.divergence.watch"]
WEIGHTS = sys.modules["_clusterrun_probe.divergence.finite_weights"]
KEPT = []  # as the global variables of a script are


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))


def step(model, optimizer, factor=1.0):
    optimizer.zero_grad()
    (model(torch.ones(2, 4, device=model[0].weight.device)).square().mean() * factor).backward()
    optimizer.step()


def save(model, number=None):
    torch.save(model.state_dict(), "last.pt")


def train(save=None, model=None, optimizer=None, steps=30, bad=13):
    model = model or network()
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for number in range(1, steps + 1):
        step(model, optimizer, math.nan if number == bad else 1.0)
        if save and number % 10 == 0:
            save(model, number)
    return model


def saves_in_place():
    train(save)


def saves_a_whole_model():
    train(lambda model, _: torch.save(model, "last.pt"))


def saves_a_list_of_tensors():
    train(lambda model, _: torch.save([each.data for each in model.parameters()], "last.pt"))


def saves_and_renames():
    def save(model, _):
        torch.save(model.state_dict(), "new.pt")
        Path("new.pt").replace("last.pt")

    train(save)


def saves_through_memory():
    def save(model, _):
        torch.save(model.state_dict(), buffer := io.BytesIO())
        Path("last.pt").write_bytes(buffer.getvalue())

    train(save)


def saves_safetensors():
    train(lambda model, _: save_file(model.state_dict(), "last.safetensors"))


def saves_distributed():
    warnings.simplefilter("ignore")
    train(lambda model, _: dcp.save(model.state_dict(), checkpoint_id="last", no_dist=True))


def saves_on_a_thread():
    def save_a_copy(model, _):
        thread = threading.Thread(target=save, args=[copy.deepcopy(model)])
        thread.start()
        thread.join()

    train(save_a_copy)


def saves_on_sigterm():
    model = network()
    signal.signal(signal.SIGTERM, lambda *_: save(model))
    train(lambda *_: signal.raise_signal(signal.SIGTERM), model)


def saves_after_its_optimizer_is_gone():
    save(train())


def truncates_first():
    def save(model, _):
        with open("last.pt", "wb") as file:  # noqa: PTH123
            torch.save(model.state_dict(), file)

    train(save)


def prunes_first():
    def save(model, number):
        shutil.rmtree(str(number - 10), ignore_errors=True)
        Path(str(number)).mkdir()
        torch.save(model.state_dict(), f"{number}/model.pt")

    train(save)


def one_value_overflows_in_the_last_step():
    def spoil_and_save(model, number):
        if number == 20:
            model[0].weight.data[3, 3] = math.inf
        save(model)

    train(spoil_and_save, bad=None)


def a_masked_parameter_diverges():
    model = network()
    model.mask = nn.Parameter(torch.tensor([0.0, -math.inf]))
    optimizer = torch.optim.SGD([model.mask], lr=0.1)
    for number in range(1, 21):
        (model.mask.softmax(0)[0] * (math.nan if number == 13 else 1)).backward()
        optimizer.step()
        if number % 10 == 0:
            save(model)


class ByHand:
    def __init__(self, model):
        self.zero_grad = model.zero_grad
        self.model = model

    def step(self):
        for parameter in self.model.parameters():
            parameter.data -= 0.01 * parameter.grad


def has_no_optimizer():
    model = network()
    train(save, model, ByHand(model))


def has_a_compiled_optimizer():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    by_hand = ByHand(model)
    by_hand.step = torch.compile(lambda: optimizer.step(), backend="eager")
    train(save, model, by_hand)


def has_no_time_for_full_readings():
    DIVERGENCE._MOST_CREDIT_SECONDS = 0
    train(save)


def moves_its_weights_in_each_step():
    """The memory that the weights have left stays finite."""
    DIVERGENCE._MOST_CREDIT_SECONDS = 0
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    def move(*_):
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()

    optimizer.register_step_pre_hook(move)
    train(save, model, optimizer)


def skips_steps_with_a_scaler():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    for _ in range(30):
        optimizer.zero_grad()
        scaler.scale(1000 * model(torch.ones(2, 4)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        save(model)
    assert 0 < AGENT.slot.optimizer_steps < 30


def has_every_kind_of_parameter():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    kinds = {
        "mask": torch.tensor([0.0, -math.inf]),
        "sum_overflows": torch.full((100,), 6e4, dtype=torch.float16),
        "brain_float": torch.full((4,), 3e38, dtype=torch.bfloat16),
        "complex": torch.ones(1, dtype=torch.complex64),
        "sparse": torch.eye(3).to_sparse(),
        "sharded": distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)]),
        "empty": torch.ones(0),
    }
    model = network()
    for name, values in kinds.items():
        model.register_parameter(name, nn.Parameter(values))
    model.integers = nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
    model.register_buffer("unset", torch.full((8,), math.nan))
    optimizer = torch.optim.SGD([*model.parameters(), nn.UninitializedParameter()], lr=0.01)
    train(save, model, optimizer, bad=None)
    # Each is watched, too.
    (weights,) = AGENT.weight_guard.watch.in_use
    for name in "sum_overflows", "brain_float", "complex", "sparse", "sharded":
        parameter = getattr(model, name)
        values = parameter.data._values() if name == "sparse" else getattr(parameter, "_local_tensor", parameter).data
        values[0] = math.nan
        weights.check()
        assert weights.spoiled.shapes == [tuple(parameter.shape)], name
        values[0] = 1
    torch.distributed.destroy_process_group()


def masks_a_choice_later():
    model = network()
    model.choices = nn.Parameter(torch.zeros(3))

    def prune_and_save(model, number):
        model.choices.data[number // 20] = -math.inf
        save(model)

    train(prune_and_save, model, bad=None)


def searches_and_saves_the_best():
    best = train(bad=None).state_dict()
    model = network()
    KEPT.append(torch.optim.Adam(model.parameters()))
    train(model=model, optimizer=KEPT[0])
    torch.save(best, "best.pt")


def trains_once_and_saves_its_best():
    model = network()
    best = copy.deepcopy(model.state_dict())
    KEPT.append(torch.optim.Adam(model.parameters()))
    train(model=model, optimizer=KEPT[0])
    torch.save(best, "best.pt")


def finds_a_learning_rate():
    DIVERGENCE.PATIENCE_SECONDS = 0
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    save(model)
    train(model=model, steps=100)
    assert AGENT.slot.read("divergence")
    model.load_state_dict(torch.load("last.pt"))
    Path("last.pt").unlink()
    train(lambda model, _: save_file(model.state_dict(), "last.safetensors"), model, optimizer, steps=250, bad=None)


def finds_a_learning_rate_on_a_copy():
    DIVERGENCE.PATIENCE_SECONDS = 0
    trial = network()
    KEPT.append(torch.optim.Adam(trial.parameters()))
    train(model=trial, optimizer=KEPT[0], steps=100)
    train(save, steps=250, bad=None)


def rolls_back_and_saves_the_bad_batch():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train(save, model, optimizer, steps=15)
    torch.save({"batch": torch.full((2, 4), math.nan)}, "batch.pt")
    torch.save(best := torch.load("last.pt"), "best.pt")
    model.load_state_dict(best)
    train(save, model, optimizer, bad=None)


def swaps_and_frees_its_parameters():
    model = train(save, bad=None)
    torch.utils.swap_tensors(model[1].bias, nn.Parameter(torch.ones(1)))
    parameter = weakref.ref(model[0].weight)
    del model
    assert parameter() is None


def uses_files_as_ever():
    train(save, bad=None)

    class Holder:
        opener = open

    with Holder().opener(file="text", mode="w") as file:
        file.write("words")
    assert pickle.loads(pickle.dumps([open, os.remove])) == [io.open, os.remove]
    assert os.unlink in os.supports_dir_fd
    assert shutil.rmtree.avoids_symlink_attacks
    shutil.move("last.pt", "moved.pt")
    assert sorted(os.listdir()) == ["moved.pt", "text"]  # noqa: PTH208


def trains_on():
    DIVERGENCE.PATIENCE_SECONDS = 0
    train(steps=250)


def ends_with_them():
    train(steps=13)


def loads_diverged_weights():
    model = network()
    model.load_state_dict({name: values * math.nan for name, values in model.state_dict().items()})
    train(model=model, steps=3)


def only_reports():
    AGENT.weight_guard.watch.stops = False
    train(lambda model, number: torch.save(model.state_dict(), f"{number}.pt"))


def is_large():
    model = network()
    model.unused = nn.Parameter(torch.zeros(50_000_000))
    readings = []
    check = WEIGHTS.OptimizerWeights.check
    WEIGHTS.OptimizerWeights.check = lambda weights: readings.append(check(weights))
    train(model=model, steps=400, bad=None)
    Path("readings").write_text(str(len(readings)))


def diverges_on_a_gpu():
    model = network().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train(save, model, optimizer, steps=10)
    torch.cuda._sleep(10**10)  # seconds of work, which any wait would have to sit out
    busy = torch.cuda.current_stream().record_event()
    train(None, model, optimizer, steps=5, bad=None)
    assert not busy.query()
    train(None, model, optimizer, steps=100, bad=98)
    save(model)


def captures_a_graph():
    model = network().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with torch.cuda.stream(torch.cuda.Stream()):
        train(None, model, optimizer, steps=3)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(model, optimizer)
    graph.replay()
    save(model)


if __name__ == "__main__":
    ends = {}
    for name in sys.argv[1:]:
        Path(name).mkdir()
        if not (pid := os.fork()):
            os.chdir(name)
            AGENT.open()
            globals()[name]()
            sys.exit()
        ends[name] = pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    Path("ends.json").write_text(json.dumps(ends))
