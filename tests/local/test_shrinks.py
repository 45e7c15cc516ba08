"""What a shrink is seen to do to an unchanged program's batches, and what becomes of the OOMs that it catches."""

import json

import pytest

from tests.support.user import DONE, program, story

SHRUNK = ("out_of_memory", [0], "shrink")
SAME = "the effective batch stays the same"
FIXED = {"size": 32}
DYNAMIC = {"size": 800}


def submit(user, options, batch, **job):
    return user.submit(local=True, command=program("restarting", "--resumes", options), batch=batch, **job)


def observed(status):
    return [(attempt["observed_batch_size"], attempt["observed_accumulation"]) for attempt in status["attempts"]]


def test_a_shrink_that_took_effect_is_said_to_once_it_has_been_seen(user):
    run = submit(user, "--batch {batch_size} --accumulate {accumulation} --fits 16", FIXED)
    status = run.finish("completed")
    assert story(status) == [SHRUNK, DONE]
    assert observed(status) == [(32, 1), (16, 2)]
    assert SAME not in status["attempts"][0]["reason"]
    assert run.shows(SAME, "explain")
    assert [attempt["caught_ooms"] for attempt in status["attempts"]] == [0, 0]
    assert not run.cautions()


def test_dynamic_batches_are_compared_by_their_budget(user):
    run = submit(user, "--budget {batch_size} --accumulate {accumulation} --fits 400", DYNAMIC)
    assert story(run.finish("completed")) == [SHRUNK, DONE]
    assert run.shows(SAME, "explain")
    assert not run.cautions()


def test_a_size_that_never_reaches_the_program_stops_the_second_attempt(user):
    status = submit(user, "--unused {batch_size} --fits 16", FIXED).finish("failed")
    assert story(status) == [SHRUNK, ("out_of_memory", [0], "stop")]
    assert status["reason"] == "the smaller size never reached the program: `--unused {batch_size}` had no effect"


def test_an_accumulation_that_arrives_without_the_size_is_stopped_within_a_few_steps(user):
    """As in a recipe with dynamic batching: --batch is accepted, and only the accumulation does anything."""
    fails_once = "--fits $(( {attempt} == 1 ? 400 : 800 )) --step-seconds 0.2 --steps 300"
    run = submit(user, "--budget 800 --batch {batch_size} --accumulate {accumulation} " + fails_once, FIXED)
    status = run.finish("failed")
    assert "`--batch {batch_size}` had no effect" in status["reason"]
    assert status["attempts"][1]["steps"] < 50
    assert run.shows("`resume` does not read the job file again", "explain")
    assert status["effective_batch_changed"]
    assert not run.shows(SAME, "explain")


@pytest.mark.parametrize("allowed", [True, False])
def test_an_accumulation_that_is_ignored_changes_the_effective_batch_only_where_allowed(user, allowed):
    steps = "--steps 30" if allowed else "--steps 100000 --save-every 100000"
    options = f"--batch {{batch_size}} --unused {{accumulation}} --fits 16 {steps}"
    run = submit(user, options, FIXED | {"allow_effective_change": allowed})
    status = run.finish("completed" if allowed else "failed")
    assert observed(status) == [(32, 1), (16, 1)]
    assert status["effective_batch_changed"]
    assert run.shows("`--unused {accumulation}` had no effect", "explain")


def test_a_program_that_keeps_skipping_batches_is_shrunk(user):
    slow_at_first = "--steps $(( {attempt} == 1 ? 9999 : 30 )) --save-every 9999 --step-seconds 0.02"
    run = submit(user, "--batch {batch_size} --accumulate {accumulation} --fits 16 --skips " + slow_at_first, FIXED)
    status = run.finish("completed")
    assert story(status) == [SHRUNK, DONE]
    caught = status["attempts"][0]["caught_ooms"]
    assert caught > 5
    assert json.loads((user.folder / "trained.json").read_text())["skipped"] == 0
    for view in "status", "explain", "report":
        assert run.shows(f"caught {caught} out-of-memory errors", view)
    assert f"{caught} OOMs caught" in user.cli("status", env={"COLUMNS": "250"}).stdout


def test_one_that_cannot_be_shrunk_runs_on_and_says_why(user):
    run = submit(user, "--fits 16 --skips --steps 60 --step-seconds 0.1", {})
    status = run.finish("completed")
    assert story(status) == [DONE]
    assert status["attempts"][0]["caught_ooms"] == 48
    assert run.shows("can't be shrunk: the job sets no batch.size", "explain")


def test_a_few_skipped_batches_are_counted_and_nothing_more(user):
    run = submit(user, "--batch {batch_size} --fits 16 --skips --steps 15 --step-seconds 0.2", FIXED)
    status = run.finish("completed")
    assert story(status) == [DONE]
    assert run.cautions() == [
        "The program caught 3 out-of-memory errors and went on, skipping 2 of its training batches."
    ]


SKIPS_EACH_LAST_BATCH = """
import torch
model = torch.nn.Linear(1, 1)
samples = torch.arange(4.0)
for epoch in range(2):
    for x in torch.utils.data.DataLoader(samples):
        try:
            if x == 3:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            model(x).sum().backward()
        except torch.OutOfMemoryError:
            continue
"""


def test_an_epochs_last_batch_counts_when_it_is_skipped(user):
    run = user.submit(local=True, command=["python", "-c", SKIPS_EACH_LAST_BATCH])
    run.finish("completed")
    assert run.shows("caught 2 out-of-memory errors and went on, skipping 2 of its training batches", "status")


RETRIES_IN_HALVES = """
import time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def forward(x):
    if len(x) > 16:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    return model(x).square().sum()

for x in torch.utils.data.DataLoader(torch.randn(32 * 20, 4), batch_size=32):
    try:
        forward(x).backward()
    except torch.OutOfMemoryError:
        for half in x.chunk(2):
            forward(half).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        for x in torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=32):
            try:
                forward(x)
            except torch.OutOfMemoryError:
                continue
    time.sleep(0.15)
"""


def test_ooms_that_cost_no_training_batch_shrink_nothing(user):
    status = user.submit(local=True, command=["python", "-c", RETRIES_IN_HALVES], batch=FIXED).finish("completed")
    assert story(status) == [DONE]
    assert status["attempts"][0]["caught_ooms"] == 60


SEARCHES = """
import time, torch
from accelerate.utils import find_executable_batch_size
samples = torch.randn(32 * 40, 4)

@find_executable_batch_size(starting_batch_size=4096)
def train(size):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.utils.data.DataLoader(samples, batch_size=size):
        if len(x) > 32:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        model(x).square().mean().backward()
        optimizer.step()
        time.sleep(0.05)

train()
"""


def test_a_search_for_the_batch_size_loses_no_batch(user):
    run = user.submit(local=True, command=["python", "-c", SEARCHES], batch={"size": 4096})
    status = run.finish("completed")
    assert story(status) == [DONE]
    assert status["attempts"][0]["caught_ooms"] > 5
    assert not run.shows("skipping", "status")
