"""Healthy programs that stand still for several times their timeouts."""

import contextlib
import shutil
import signal
import time

import psutil
import pytest

from clusterrun.rules.stalls.deadlines import LEAST_STEP_SECONDS
from tests.support.user import DONE, program, story
from tests.support.waiting import until

TIGHT = {"step_timeout": "1.5s", "pause_timeout": "1.5s", "startup_timeout": "2s"}
LONG = 6
TWO_RANKS = {"resources": {"tasks_per_node": 2}, "batch": {"size": 8}}


def test_data_preparation_validation_scoring_and_a_long_save(user):
    run = user.submit(local=True, command=program("unmodified", "pauses", LONG), watchdog=TIGHT, **TWO_RANKS)
    status = run.finish("completed")
    assert story(status) == [DONE]
    assert status["attempts"][0]["steps"] == 10
    assert run.log().count("paused for") == 4


def test_an_oom_that_every_rank_catches_does_not_shorten_a_later_pause(user):
    watchdog = {"step_timeout": "1.5s"}
    run = user.submit(local=True, command=program("unmodified", "oom_everywhere", LONG), watchdog=watchdog, **TWO_RANKS)
    assert story(run.finish("completed")) == [DONE]
    assert [rank.ooms for rank in run.ranks()] == [1, 1]


RECOMPILING = f"""
import time, torch

def slow_backend(graph, inputs):
    print("compiling")
    end = time.monotonic() + {LONG} * (len(inputs[0]) + len(inputs[-1]) > 12)
    while time.monotonic() < end:
        pass
    return graph

model = torch.nn.Linear(4, 1, bias=False)
compiled = torch.compile(model, backend=slow_backend, dynamic=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for rows in (2, 2, 2, 16, 16):
    compiled(torch.ones(rows, 4)).sum().backward()
    optimizer.step()
"""


def test_a_recompile_in_mid_training(user):
    (user.folder / "train.py").write_text(RECOMPILING)
    run = user.submit(local=True, command="python train.py", watchdog=TIGHT)
    status = run.finish("completed")
    assert story(status) == [DONE]
    assert run.log().count("compiling") == 2
    assert status["attempts"][0]["steps"] == 5


def test_a_program_that_the_probe_cannot_see(user):
    run = user.submit(local=True, command="until [ -e finish ]; do sleep 1; done", watchdog=TIGHT)
    until(lambda: any(rank.tick > 4 * LONG for rank in run.ranks()))
    assert "can't see" in run.explain()
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [DONE]


def test_a_phase_has_its_own_timeout(user):
    code = f"""
import os, time, clusterrun
clusterrun.beat()
with clusterrun.phase("upload", timeout="1h"):
    time.sleep({LONG})
with clusterrun.phase("scoring", timeout="1s"):
    while os.environ["CLUSTERRUN_ATTEMPT"] == "1":
        pass
"""
    run = user.submit(local=True, command=["python", "-c", code], watchdog=TIGHT)
    status = run.finish("completed")
    assert story(status) == [("hang", [0], "restart"), DONE]
    assert "phase 'scoring'" in status["attempts"][0]["summary"]


@pytest.mark.parametrize("spared", ["nobody", "clusterrun.watchdog", "clusterrun.watchdog clusterrun.worker"])
def test_the_whole_job_suspended_and_resumed(user, spared):
    run = user.submit(local=True, command=program("beating"), watchdog=TIGHT, **TWO_RANKS)
    until(lambda: [rank.started for rank in run.ranks()] == [True, True])
    suspended = [process for process in run.processes() if set(spared.split()).isdisjoint(process.cmdline())]
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for process in suspended:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(LONG * (number == signal.SIGSTOP))  # the suspension itself
    run.await_steps(max(rank.steps for rank in run.ranks()) + 40)
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [DONE]


def test_heartbeats_that_cannot_be_written_mean_unknown(user):
    run = user.submit(local=True, command=program("beating"), watchdog=TIGHT)
    run.await_steps()
    folder = run.dir.attempt(1).heartbeats
    shutil.move(folder, folder.with_name("away"))
    steps = len((run.path / "steps").read_text())
    until(lambda: len((run.path / "steps").read_text()) > steps + 40 * LONG)
    shutil.move(folder.with_name("away"), folder)
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [DONE]


LOOKALIKES = {  # and their steps
    "searches_for_the_batch_size": 4,
    "skips_a_long_utterance_in_validation": 6,
    "falls_back_from_huge_pages": 6,
    "samples_from_the_model_with_gradients_on": 6,
    "breaks_off_after_a_forward_pass": 6,
    "evaluates_through_the_function_that_trains": 6,
    "pauses_between_micro_batches": 6,
    "pauses_after_a_step_that_overflowed": 6,
}


@pytest.mark.parametrize("what", LOOKALIKES)
def test_a_pause_that_looks_like_a_stuck_step_or_a_silent_oom(user, what):
    """The limit after an OOM is never longer than the step's."""
    watchdog = {"step_timeout": "2s"}
    run = user.submit(local=True, command=program("lookalikes", what, LONG), watchdog=watchdog, **TWO_RANKS)
    status = run.finish("completed")
    assert story(status) == [DONE], run.explain()
    assert status["attempts"][0]["steps"] == LOOKALIKES[what]


def test_steps_whose_backward_pass_no_hook_sees(user):
    command = program("lookalikes", "bypasses_the_backward_hook", LONG)
    watchdog = {"step_timeout": "2s", "pause_timeout": "2s", "busy_timeout": "3s", "startup_timeout": "1m"}
    status = user.submit(local=True, command=command, watchdog=watchdog, **TWO_RANKS).finish("completed")
    assert story(status) == [DONE] and status["attempts"][0]["steps"] == 24


@pytest.mark.long
def test_an_operation_that_outlasts_the_steps_timeout_on_the_defaults(user):
    command = program("lookalikes", "refreshes_a_preconditioner", LEAST_STEP_SECONDS + 8)
    assert story(user.submit(local=True, command=command, **TWO_RANKS).finish("completed")) == [DONE]
