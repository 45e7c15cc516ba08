"""With no periodic checkpoint at all, a recovered run is the same experiment as an undisturbed one."""

import pytest

from tests.support.covering import cases
from tests.support.experiment import assert_same_experiment
from tests.support.user import DONE, program, story

JOB = {
    "resources": {"tasks_per_node": 2},
    "batch": {"size": 8},
    "checkpoint": {"every": "never"},
    "watchdog": {"step_timeout": "3s"},
}
STORIES = {
    "two shrinks in a row, the second at an epoch's last step": (
        "1:silent_oom:1:5 2:silent_oom:0:14",
        [("out_of_memory", [1], "shrink"), ("out_of_memory", [0], "shrink"), DONE],
    ),
    "a raised OOM, then a hang with no evidence": (
        "1:raised_oom:0:4 2:hang:1:7",
        [("out_of_memory", [0], "shrink"), ("hang", [1], "shrink"), DONE],
    ),
    "each rank killed in turn": (
        "1:kill:0:6 2:kill:1:16",
        [("killed", [0], "restart"), ("killed", [1], "restart"), DONE],
    ),
}


@pytest.mark.parametrize("name", cases(STORIES, always=["two shrinks in a row, the second at an epoch's last step"]))
def test_after(user, undisturbed, name):
    faults, attempts = STORIES[name]
    run = user.submit(local=True, command=program("looped", faults), **JOB)
    status = run.finish("completed")
    assert story(status) == attempts, run.explain()
    interrupted = [int(fault.rsplit(":", 1)[1]) for fault in faults.split()]
    assert [attempt["resumed_step"] for attempt in status["attempts"]] == [0, *(step - 1 for step in interrupted)]
    assert f"Saved step {interrupted[0] - 1}" in status["attempts"][0]["rescue"]
    assert_same_experiment(run, undisturbed)


def test_cancel_saves_and_resume_goes_on(user, undisturbed):
    run = user.submit(local=True, command=program("looped", "1:slow:0:3"), **JOB)
    run.await_steps(3)
    assert "Saved step" in user.cli("cancel", run.path).stdout
    (cancelled,) = run.finish("cancelled")["attempts"]
    assert cancelled["saved_step"] == cancelled["last_step"] >= 3
    user.cli("resume", run.path, "batch.size=2")
    status = run.finish("completed")
    assert (status["batch_size"], status["accumulation"], status["effective_batch_changed"]) == (2, 4, False)
    assert_same_experiment(run, undisturbed)


def test_a_rescue_that_cannot_be_done_is_journalled(user):
    code = """
import os, threading, torch
from clusterrun.training import Loop

class Stuck(torch.optim.SGD):
    def step(self):
        if step.number == 5 and os.environ["CLUSTERRUN_ATTEMPT"] == "1":
            threading.Event().wait()

with Loop() as loop:
    model = loop.ddp(torch.nn.Linear(1, 1))
    optimizer = Stuck(model.parameters(), lr=0.1)
    loop.track(model=model, optimizer=optimizer)
    for step in loop.steps(torch.ones(48, 1)):
        for x in step:
            step.backward(model(x).mean())
        optimizer.step()
"""
    job = JOB | {"resources": {}, "checkpoint": {"every": 3}}
    first, second = user.submit(local=True, command=["python", "-c", code], **job).finish("completed")["attempts"]
    assert first["rescue"].startswith("No checkpoint could be taken")
    assert "step 3 costs 1 step" in first["rescue"]
    assert second["resumed_step"] == 3
