"""What a restart is seen to do: whether it resumed, and from what."""

import json

import pytest

from tests.support.user import DONE, program, story

KILLED = ("killed", [0], "restart")


def starts(status):
    return [(attempt["started_over"], attempt["resumed_from"]) for attempt in status["attempts"]]


@pytest.mark.parametrize("kind", ["torch", "safetensors", "distributed"])
def test_a_resume_is_seen_and_pretrained_weights_are_none(user, kind):
    command = program("restarting", "--pretrained --resumes --killed-at 15 --format", kind)
    run = user.submit(local=True, command=command)
    status = run.finish("completed")
    checkpoint = str(user.folder / f"exp/step-10.{kind}")
    assert starts(status) == [(None, None), (False, checkpoint)]
    assert run.shows(f"Resumed from {checkpoint}", "explain")
    assert not run.cautions()


@pytest.mark.parametrize("weights", ["", "--seed 0", "--pretrained"])
def test_a_format_of_its_own_is_unknown(user, weights):
    run = user.submit(local=True, command=program("restarting", "--resumes --killed-at 15 --format own", weights))
    assert starts(run.finish("completed")) == [(None, None), (None, None)]
    assert json.loads((user.folder / "trained.json").read_text())["start"] == 10
    assert run.shows("Whether it resumed is not known", "explain")
    assert not run.cautions()


@pytest.mark.parametrize("weights", ["", "--pretrained"])
def test_a_start_from_nothing_is_in_every_view_and_notification(user, weights):
    notify = [{"command": "cat >> notified", "on": ["recovery", "end"]}]
    command = program("restarting", "--killed-at 15 --step-seconds 0.1", weights)
    run = user.submit(local=True, command=command, notify=notify)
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
