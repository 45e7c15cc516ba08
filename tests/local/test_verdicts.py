"""Failures whose first appearance misleads. Each must get its verdict, its remedy, and words that lead to the cause."""

import pytest

from tests.support.covering import cases
from tests.support.user import DONE, PROGRAMS, program, story

WATCHDOG = {"step_timeout": "4s", "pause_timeout": "6s"}
SOURCE = (PROGRAMS / "epochs.py").read_text().splitlines()


def line_of(comment):
    return "epochs.py:" + next(str(number) for number, text in enumerate(SOURCE, start=1) if comment in text)


def submit(user, what, ranks=2, **watchdog):
    command = program("epochs", what, "{batch_size} {accumulation}")
    job = {"resources": {"tasks_per_node": ranks}, "batch": {"size": 16}, "watchdog": WATCHDOG | watchdog}
    return user.submit(local=True, command=command, **job)


def sizes(status):
    return [attempt["batch_size"] for attempt in status["attempts"]]


MISMATCHES = {  # the culprit, and what `explain` must say
    "skips_a_batch": (1, "skipped a training batch", "began 19 backward passes, and took 20 training batches"),
    "loader_error_is_caught": (0, "ended its epoch early, after 4 training batches of 10", "loader raised KeyError"),
    "stops_early_alone": (0, "left the training loop", "broadcast the decision"),
    "validates_alone": (0, "rank 0 made a collective that rank 1 did not", "in validate", "model.module"),
}


@pytest.mark.parametrize("what", cases(MISMATCHES, always=["skips_a_batch", "validates_alone"]))
def test_each_kind_of_mismatch_is_told_apart(user, what):
    culprit, *words = MISMATCHES[what]
    run = submit(user, what)
    assert story(run.finish("failed")) == [("rank_mismatch", [culprit], "stop")], run.explain()
    assert all(run.shows(text, "explain") for text in words), run.explain()
    assert not run.shows("DistributedSampler", "explain")


def test_an_oom_before_any_batch_restarts_unchanged(user):
    status = submit(user, "gpu_was_full_once", ranks=1).finish("completed")
    assert story(status) == [("out_of_memory", [0], "restart"), DONE]
    assert sizes(status) == [16, 16] and status["attempts"][0]["stage"] == "before_data"


def test_one_that_comes_back_at_a_smaller_batch_stops_the_run_at_its_first_batch(user):
    status = submit(user, "model_does_not_fit", ranks=1).finish("failed")
    assert sizes(status) == [16, 16, 8] and status["batch_size"] == 16
    assert "before any batch" in status["reason"]


def test_a_validation_that_no_shrink_reaches_stops_the_run(user):
    status = submit(user, "validation_has_its_own_batch", ranks=1).finish("failed")
    assert sizes(status) == [16, 8] and status["batch_size"] == 16
    assert "ran out of memory in validation" in status["attempts"][0]["summary"]
    assert "did not change its batch of 24 samples" in status["reason"]


def test_a_validation_that_shrinks_with_the_batch_is_shrunk_until_it_fits(user):
    assert sizes(submit(user, "validation_follows_the_batch", ranks=1).finish("completed")) == [16, 8, 4]


def test_a_sample_that_fits_at_no_size_is_named_by_the_third_attempt(user):
    run = submit(user, "long_sample", ranks=1)
    status = run.finish("failed")
    assert sizes(status) == [16, 8, 4] and status["batch_size"] == 16
    assert status["reason"].startswith("step 5 fits at no size")
    assert run.shows("among samples 76, 77, 78, 79 of the data set", "explain")


def test_a_leak_in_a_loader_worker_is_shown_and_restarted_at_the_same_batch(user):
    run = submit(user, "loader_leaks", ranks=1, pause_timeout="1m")
    status = run.finish("completed")
    assert sizes(status) == [16, 16, 16], run.explain()
    assert run.shows("rank 0's loader workers and other children grew steadily", "explain")


LEAKING = """
import pathlib, clusterrun
place = pathlib.Path("place")
first = int(place.read_text()) + 1 if place.exists() else 1
for step in range(first, 36):
    clusterrun.beat(step)
    place.write_text(str(step))
    if step - first == 9:
        raise MemoryError
"""


def test_a_failure_after_as_many_steps_wherever_it_begins_takes_the_shrink_back(user):
    job = {"batch": {"size": 8, "min": 4}, "recovery": {"max_retries": 1}}
    status = user.submit(local=True, command=["python", "-c", LEAKING], **job).finish("completed")
    assert sizes(status) == [8, 4, 8, 8]
    assert "looks like a leak" in status["attempts"][1]["reason"]


def test_a_rank_that_blocks_between_its_passes_has_the_steps_timeout(user):
    status = submit(user, "blocks_before_backward", pause_timeout="1h").finish("completed")
    assert story(status) == [("hang", [1], "shrink"), DONE]
    assert "inside a step" in status["attempts"][0]["summary"]


def test_a_hang_after_the_training_loop_does_not_shrink(user):
    status = submit(user, "hangs_after_training", ranks=1).finish("completed")
    assert story(status) == [("hang", [0], "restart"), DONE]
    assert "after the training loop" in status["attempts"][0]["summary"]


def test_a_stale_handle_is_retried(user):
    assert story(submit(user, "stale_handle", ranks=1).finish("completed")) == [("storage", [0], "restart"), DONE]


def test_a_stuck_loader_workers_stack_is_shown(user):
    run = submit(user, "loader_worker_is_stuck", ranks=1)
    assert story(run.finish("completed")) == [("data_stall", [0], "restart"), DONE]
    assert all(run.shows(line_of("the worker's line"), view) for view in ("explain", "report")), run.explain()


def test_an_exit_shows_its_line_and_the_last_warning_and_a_transcript_is_no_evidence(user):
    run = submit(user, "gives_up")
    status = run.finish("failed")
    assert story(status) == [("error", [1], "stop")]
    summary = "rank 1 failed: exited with status 3, at " + line_of("the exit's line") + " in train_on"
    assert status["attempts"][0]["summary"] == summary
    assert "the loss is growing" in run.explain().partition("Warned")[2].partition("REF")[0]
    assert run.shows(f"The run failed in attempt 1, after 10 steps: {summary}.", "report")

    # Only now has it been seen that a restart meets the same error.
    assert not run.shows("the same error", "explain")
    user.cli("resume", run.path)
    run.finish("failed")
    assert run.shows("Attempt 1 met the same error", "explain")


def test_a_crash_in_native_code_shows_its_line(user):
    status = submit(user, "crashes").finish("failed")
    assert story(status) == [("error", [1], "stop")]
    assert "crashed with SIGSEGV, at " + line_of("the crash's line") in status["attempts"][0]["summary"]


def test_a_crash_at_exit_says_that_the_work_was_done(user):
    status = submit(user, "crashes_at_exit").finish("failed")
    assert "at exit, after the program had run to its end" in status["attempts"][0]["summary"]
    assert "had done its work" in status["reason"]


STUCK_IN_AN_IMPORT = """
import os, sys, time
if os.environ["CLUSTERRUN_ATTEMPT"] != "1":
    sys.exit()
if os.environ["RANK"] == "1":
    time.sleep(10_000)
import torch.distributed
torch.distributed.init_process_group("gloo")
"""


def test_a_rank_that_never_gets_to_torch_has_a_deadline_once_its_peers_wait(user):
    job = {"resources": {"tasks_per_node": 2}, "watchdog": {"startup_timeout": "3s"}}
    status = user.submit(local=True, command=["python", "-c", STUCK_IN_AN_IMPORT], **job).finish("completed")
    assert story(status) == [("network", [1], "restart"), DONE]


def test_on_the_defaults_a_silent_oom_with_a_waiting_peer_gets_the_short_deadline(user):
    job = {"resources": {"tasks_per_node": 2}, "batch": {"size": 8}}
    status = user.submit(local=True, command=program("unmodified", "oom_swallowed"), **job).finish("completed")
    first = status["attempts"][0]
    assert story(status) == [("out_of_memory", [1], "shrink"), DONE] and first["confirmed"]
    assert "the limit after an OOM is 10s" in first["evidence"][0] and "can't allocate memory" in first["evidence"][1]
