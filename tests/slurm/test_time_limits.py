"""What a time limit does to programs that resume, that start over, and that save nothing."""

import pytest

from tests.support.user import DONE, program, story
from tests.support.waiting import until

pytestmark = pytest.mark.long

ONE_MINUTE = {"resources": {"time": "1m"}, "recovery": {"via": "resubmit"}}
ENDLESS = "--step-seconds 0.1 --steps 99999"
TIME_LIMIT = ("time_limit", [], "restart")


def test_a_program_that_starts_over_is_stopped_before_it_overwrites_anything(slurm, user):
    run = user.submit(command=program("restarting", "--pretrained --save-every 1", ENDLESS), **ONE_MINUTE)
    first = user.folder / "exp/step-1.torch"
    until(first.with_stem("step-2").exists)  # only then is the first one whole
    written = first.stat().st_mtime_ns
    status = run.finish("failed")
    assert story(status) == [TIME_LIMIT, ("error", [], "stop")]
    assert "can never finish" in status["reason"]
    assert run.shows('resume: {glob: "exp/step-*.torch"', "explain")
    assert first.stat().st_mtime_ns == written


SAVES_AT_THE_TOP = """
import os, time, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    with open("last.tmp", "wb") as file:
        torch.save({"model": model.state_dict(), "attempt": os.environ["CLUSTERRUN_ATTEMPT"]}, file)
    os.replace("last.tmp", "last.pt")
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    time.sleep(0.1)
"""


def test_a_checkpoint_that_it_overwrites_before_its_first_step_is_put_back(slurm, user):
    import torch

    run = user.submit(command=["python", "-c", SAVES_AT_THE_TOP], **ONE_MINUTE)
    assert story(run.finish("failed")) == [TIME_LIMIT, ("error", [], "stop")]
    assert torch.load(user.folder / "last.pt")["attempt"] == "1"
    assert run.shows("It has been put back", "explain")


def test_a_program_that_resumes_from_a_format_of_its_own_goes_on(slurm, user):
    steps = "--step-seconds 0.1 --steps $(( {attempt} == 1 ? 99999 : $(ls exp | wc -l) * 10 + 20 ))"
    run = user.submit(command=program("restarting", "--pretrained --resumes --format own", steps), **ONE_MINUTE)
    status = run.finish("completed")
    assert story(status) == [TIME_LIMIT, DONE]
    assert status["attempts"][1]["started_over"] is None


SAVES_NOTHING = """
import os, time, torch
model = torch.nn.Linear(2, 1)
while not os.path.exists("finish"):
    model(torch.ones(2)).sum().backward()
    time.sleep(0.1)
"""


def test_a_program_that_saves_nothing_is_warned_and_may_use_the_last_seconds(slurm, user):
    run = user.submit(command=["python", "-c", SAVES_NOTHING], **ONE_MINUTE)
    until(lambda: run.shows("no checkpoint has been seen", "status"))
    until(lambda: run.history()[-1].allocation_seconds_left <= 11)  # any other program is stopped with 15 s left
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [DONE]
