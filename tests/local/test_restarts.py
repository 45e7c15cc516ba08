"""What a restart is seen to do: whether it resumed, and from what."""

import json

import pytest

from tests.support.covering import cases
from tests.support.user import DONE, program, story
from tests.support.waiting import until

KILLED = ("killed", [0], "restart")


def starts(status):
    return [(attempt["started_over"], attempt["resumed_from"]) for attempt in status["attempts"]]


@pytest.mark.parametrize("kind", cases(["torch", "safetensors", "distributed"], always=["torch"]))
def test_a_resume_is_seen_and_pretrained_weights_are_none(user, kind):
    command = program("restarting", "--pretrained --resumes --killed-at 15 --format", kind)
    run = user.submit(local=True, command=command)
    status = run.finish("completed")
    checkpoint = str(user.folder / f"exp/step-10.{kind}")
    assert starts(status) == [(None, None), (False, checkpoint)]
    assert run.shows(f"Resumed from {checkpoint}", "explain")
    assert not run.cautions()


@pytest.mark.parametrize("weights", cases(["", "--seed 0", "--pretrained"], always=[""]))
def test_a_format_of_its_own_is_unknown(user, weights):
    run = user.submit(local=True, command=program("restarting", "--resumes --killed-at 15 --format own", weights))
    assert starts(run.finish("completed")) == [(None, None), (None, None)]
    assert json.loads((user.folder / "trained.json").read_text())["start"] == 10
    assert run.shows("Whether it resumed is not known", "explain")
    assert not run.cautions()


@pytest.mark.parametrize("weights", cases(["", "--pretrained"], always=["--pretrained"]))
def test_a_start_from_nothing_is_in_every_view_and_notification(user, weights):
    notify = [{"command": "cat >> notified", "on": ["recovery", "end"]}]
    command = program("restarting", "--killed-at 15 --step-seconds 0.1 --waits-for go", weights)
    run = user.submit(local=True, command=command, notify=notify)
    # Steps that the supervisor first hears of together with their checkpoint seem to have taken no time.
    until(lambda: any(point.steps for point in run.history()))
    (user.folder / "go").touch()
    status = run.finish("completed")
    assert story(status) == [KILLED, DONE]
    assert starts(status) == [(None, None), (True, None)]
    assert status["attempts"][1]["lost_seconds"] > 0
    ignored = f"ignored the checkpoint {user.folder}/exp/step-10.torch"
    for view in "status", "explain", "report":
        assert run.shows(ignored, view)
        assert run.shows('resume: {glob: "exp/step-*.torch"', view)
    assert "started over" in user.cli("status", env={"COLUMNS": "250"}).stdout
    assert (user.folder / "notified").read_text().count(ignored) >= 2


def test_a_checkpoint_that_the_program_was_given_and_ignored_is_named(user):
    resume = {"glob": "exp/step-*", "args": "--unused {checkpoint}"}
    run = user.submit(local=True, command=program("restarting", "--killed-at 15"), resume=resume)
    assert starts(run.finish("completed"))[1] == (True, None)
    assert run.shows("Check that resume.args has the program's own option", "status")


def test_a_checkpoint_that_the_program_finds_by_itself_may_be_another_runs(user):
    code = """
import os, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
model(torch.ones(2)).sum().backward()
optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
"""
    first = user.submit(local=True, command=["python", "-c", code])
    assert first.finish("completed")["foreign_checkpoint"] is None
    second = user.submit(local=True, command=["python", "-c", code])
    assert second.finish("completed")["foreign_checkpoint"] == str(user.folder / "last.pt")
    assert second.shows("last.pt, which it did not write", "status")


FOLDS = """
import os, signal, torch
for fold in range(3):
    if os.path.exists(f"fold-{fold}.pt"):
        continue
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        if (fold, step, os.environ["CLUSTERRUN_ATTEMPT"]) == (1, 4, "1"):
            os.kill(os.getpid(), signal.SIGKILL)
    torch.save(model.state_dict(), f"fold-{fold}.pt")
"""


def test_a_program_that_skips_its_finished_folds_is_not_accused(user):
    run = user.submit(local=True, command=["python", "-c", FOLDS])
    assert starts(run.finish("completed")) == [(None, None), (None, None)]
    assert not run.cautions()


WARMS_UP = """
import copy, os, signal, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())

def step():
    model(torch.ones(2)).sum().backward()
    optimizer.step()

def restore(state):
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])

initial = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
for _ in range(int(sys.argv[1])):
    step()
restore(initial)
resumes = os.path.exists("last.pt")
if resumes:
    restore(torch.load("last.pt"))
for _ in range(10):
    step()
torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
if not resumes:
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(("steps", "started_over"), [(3, False), (10, None)])
def test_steps_to_warm_up_before_the_load_are_no_start_from_nothing(user, steps, started_over):
    run = user.submit(local=True, command=["python", "-c", WARMS_UP, str(steps)])
    assert [each["started_over"] for each in run.finish("completed")["attempts"]] == [None, started_over]
    assert not run.cautions()


TUNES_A_HEAD = """
import os, signal, torch
from safetensors.torch import load_file, save_file

class WithFlags(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["is_matrix"] = parameter.ndim == 2

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 1), torch.nn.Linear(1, 70000))
if not os.path.exists("base.safetensors"):
    save_file(model.state_dict(), "base.safetensors")
    os._exit(0)
resumes = os.path.exists("last.safetensors")
model.load_state_dict(load_file("last.safetensors" if resumes else "base.safetensors"))
optimizer = WithFlags(model[1].parameters())
for _ in range(10):
    model(torch.ones(256)).mean().backward()
    optimizer.step()
save_file(model.state_dict(), "last.safetensors")
if not resumes:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_checkpoint_that_differs_from_the_pretrained_weights_in_one_small_layer(user):
    """Its optimizer has a state from the start, too, which is no sign of another run's checkpoint."""
    user.submit(local=True, command=["python", "-c", TUNES_A_HEAD]).finish("completed")
    run = user.submit(local=True, command=["python", "-c", TUNES_A_HEAD])
    assert starts(run.finish("completed")) == [(None, None), (False, str(user.folder / "last.safetensors"))]
    assert not run.cautions()


LIGHTNING = """
import os, signal, torch, lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        if self.global_step == 15 and os.environ["CLUSTERRUN_ATTEMPT"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

saver = lightning.pytorch.callbacks.ModelCheckpoint("exp", every_n_train_steps=10)
trainer = lightning.Trainer(max_steps=18, logger=False, accelerator="cpu", callbacks=[saver])
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(100, 2)))
"""


def test_the_ignored_checkpoint_is_named_though_it_was_saved_by_way_of_memory(user):
    (user.folder / "train.py").write_text(LIGHTNING)
    run = user.submit(local=True, command="python train.py", attach="none")
    assert starts(run.finish("completed"))[1] == (True, None)
    assert run.shows('resume: {glob: "exp/epoch=*-step=*.ckpt"', "explain")


ALONE = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.nn.Linear(2, 1)(torch.ones(2)).sum().backward()
time.sleep(600)
"""


def test_nodes_that_each_train_alone_are_stopped(user):
    (user.folder / "train.py").write_text(ALONE)
    command = "torchrun --standalone --nnodes 1 --local-addr 127.0.0.1 train.py"
    status = user.submit(local=True, command=command, launch="self", resources={"nodes": 2}).finish("failed")
    assert story(status) == [("rank_mismatch", [], "stop")]
    assert status["attempts"][0]["summary"] == "the program's world size is 1, and the job has 2 ranks"
