"""What the three programs beside this share: a small model in double precision, a ledger, and staged faults.

None of them knows of clusterrun. TOY is JSON with the options below, and `faults`, which maps an attempt's number to
[what, where, which step or epoch], for the last rank.
"""

import atexit
import gc
import importlib.metadata
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

gc.disable()  # these programs mostly import and exit, and collecting garbage makes both slower
atexit.register(gc.freeze)

# Each framework would import these only because they are installed, which takes a quarter of a program's time.
# Here they seem not to be. The shipped jobs are tested with all of them.
OPTIONAL = {"with_lightning": ["scipy", "transformers"], "with_trainer": ["scipy", "kernels"]}
ABSENT = OPTIONAL.get(Path(sys.argv[0]).stem, [])


def distribution_unless_absent(name, find=importlib.metadata.distribution):
    if name in ABSENT:
        raise importlib.metadata.PackageNotFoundError(name)
    return find(name)


sys.modules.update(dict.fromkeys(ABSENT))
importlib.metadata.distribution = distribution_unless_absent

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

OPTIONS = json.loads(os.environ.get("TOY", "{}"))
ATTEMPT = os.environ.get("CLUSTERRUN_ATTEMPT", "1")
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, ACCUMULATION, EPOCHS = OPTIONS.get("batch", 32), OPTIONS.get("accumulation", 2), OPTIONS.get("epochs", 4)
DEVICE = OPTIONS.get("device", "cpu")
TRAIN = list(range(208 * RANKS))  # on each rank, six batches and a half
HELD_OUT = list(range(1000, 1000 + 64 * RANKS))
INPUTS = torch.arange(1200 * 5, dtype=torch.float64, device=DEVICE).reshape(1200, 5).mul(0.37).sin()
TARGETS = INPUTS.roll(1, 1).square().sum(1)


def output_folder():
    """With `new_folder`, as under Hydra."""
    return f"exp/{ATTEMPT}" if OPTIONS.get("new_folder") else "exp"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(8) if OPTIONS.get("batch_norm") else nn.LayerNorm(8)
        dropout = nn.Dropout(OPTIONS.get("dropout", 0.0))
        self.layers = nn.Sequential(nn.Linear(5, 8), norm, nn.Tanh(), dropout, nn.Linear(8, 1)).double()

    def forward(self, labels):
        reduction = OPTIONS.get("reduction", "mean")
        loss = nn.functional.mse_loss(self.layers(INPUTS[labels])[:, 0], TARGETS[labels], reduction=reduction)
        (LEDGER.trained_on if self.training else LEDGER.validated_on)(labels.tolist(), loss)
        return {"loss": loss}


def optimizer_for(parameters):
    return torch.optim.Adam(parameters, lr=0.02)


def plateau_for(optimizer):
    """Each validation but the first lowers the rate, so one that is left out or repeated shows in the weights."""
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", factor=0.7, patience=0, threshold=10)


class ByDuration:
    """A sampler of the program's own, whose batches vary in size. It draws as it goes."""

    sizes = (40, 1, 25, 60, 2, 47, 33)

    def __iter__(self):
        order = TRAIN[RANK::RANKS]
        random.shuffle(order)
        for size in self.sizes[:: 1 - 2 * RANK]:
            yield [order.pop(random.randrange(len(order))) for _ in range(size)]

    def __len__(self):
        return len(self.sizes)


class Ledger:
    """Writes the samples of each optimizer step, and brings on this attempt's fault."""

    def __init__(self):
        self.what, self.where, self.when = OPTIONS.get("faults", {}).get(ATTEMPT, [None] * 3)
        self.optimizer = None
        self.fit = 0
        self.passes = []
        self.validations = 0
        register_optimizer_step_post_hook(self.stepped)
        Path(f"pid-{RANK}").write_text(str(os.getpid()))

    @property
    def steps(self):
        """Adam's count comes through a checkpoint."""
        return int(next(iter(self.optimizer.state.values()), {"step": 0})["step"])

    def trained_on(self, samples, loss):
        time.sleep(OPTIONS.get("seconds_in_attempt", {}).get(ATTEMPT, OPTIONS.get("seconds", 0)))
        self.passes.append(samples)
        if self.when != self.steps + 1:
            return
        self.reach("first")
        if self.where == "last" and sum(map(len, self.passes)) == BATCH * ACCUMULATION:
            loss.register_hook(lambda _: self.reach("last"))  # in the backward pass, on which the peers wait

    def validated_on(self, samples, _loss):
        self.write(f"validation-{ATTEMPT}-{RANK}", len(samples))
        if self.steps and self.when == self.epoch():
            self.reach("validation")

    def epoch_ends(self):
        self.passes.clear()  # SpeechBrain drops those that don't fill a step
        if self.when == self.epoch():
            self.reach("epoch's end")

    def epoch(self):
        return self.steps // OPTIONS["steps_in_an_epoch"]

    def stepped(self, *_):
        self.write(f"ledger-{ATTEMPT}-{RANK}", [self.fit, self.steps, self.passes])
        self.passes.clear()

    def write(self, name, line):
        with Path(f"{name}.jsonl").open("a") as file:
            print(json.dumps(line), file=file)

    def reach(self, place):
        if place == self.where and RANK == RANKS - 1 and self.fit == OPTIONS.get("fault_in_fit", 0):
            self.where = None
            FAULTS[self.what](place)


def run_out_of_memory(_place):
    torch.empty(2**60 if DEVICE == "cpu" else 2**45, dtype=torch.uint8, device=DEVICE)


def swallow_an_oom_and_hang(place):
    try:
        run_out_of_memory(place)
    except RuntimeError:
        threading.Event().wait()


def block_the_stream(_place):
    torch.cuda._sleep(1 << 40)  # minutes, as behind a collective
    threading.Event().wait()


def be_told_to_stop(place):
    """As SLURM tells it: by a signal to every rank, from outside. The validation then outlasts the time allowed."""
    subprocess.run(["kill", "-TERM", *(Path(f"pid-{rank}").read_text() for rank in range(RANKS))], check=True)
    if place == "validation":
        threading.Event().wait()


FAULTS = {
    "swallowed OOM": swallow_an_oom_and_hang,
    "hang": lambda _: threading.Event().wait(),
    "blocked stream": block_the_stream,
    "raised OOM": run_out_of_memory,
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "planned stop": be_told_to_stop,
}
LEDGER = Ledger()
exec(OPTIONS.get("first", ""))  # whatever else a test wants changed


def report(model, **more):
    if RANK == 0:
        weights = [value for tensor in model.state_dict().values() for value in tensor.flatten().tolist()]
        Path(f"result-{LEDGER.fit}.json").write_text(json.dumps({"weights": weights, **more}))
