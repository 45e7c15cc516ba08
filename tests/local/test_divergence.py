"""Whole runs whose weights become NaN. tests/probe/test_divergence.py has the many ways to save, and the lookalikes."""

import torch

from tests.support.user import DONE, program, story

DIVERGED = ("diverged", [], "stop")


def saved(user):
    return sorted(path.name for path in (user.folder / "exp").iterdir())


def test_it_stops_before_the_next_save(user):
    run = user.submit(local=True, command=program("restarting", "--nan-at 14"))
    status = run.finish("failed")
    assert story(status) == [DIVERGED]
    kept = f"the last finite checkpoint is {user.folder}/exp/step-10.torch"
    assert status["attempts"][0]["summary"] == f"the weights became non-finite in step 14 of the attempt; {kept}"
    assert saved(user) == ["step-10.torch"]


def test_a_program_that_ends_with_them_has_not_completed(user):
    run = user.submit(local=True, command=program("restarting", "--nan-at 14 --format none"))
    assert story(run.finish("failed")) == [DIVERGED]


def test_report_only_tells(user):
    notify = [{"command": "cat >> notified", "on": ["failure"]}]
    command = program("restarting", "--nan-at 14")
    run = user.submit(local=True, command=command, recovery={"on_nan": "report"}, notify=notify)
    assert story(run.finish("completed")) == [DONE]
    assert saved(user) == ["step-10.torch", "step-20.torch", "step-30.torch"]
    assert run.shows("non-finite in step 14", "status")
    assert "non-finite in step 14" in (user.folder / "notified").read_text()


def run_loop(user, **job):
    command = program("looped", "1:nan:1:9")
    checkpoint = {"every": 2, "keep": 1}
    return user.submit(local=True, command=command, resources={"tasks_per_node": 2}, checkpoint=checkpoint, **job)


def assert_only_step_8_is_kept(run):
    (checkpoint,) = run.dir.checkpoints.glob("step-*")
    assert int(checkpoint.stem.split("-")[1]) == 8
    weights = torch.load(checkpoint)["state"]["model"]
    assert all(value.isfinite().all() for value in weights.values())


def test_loop_names_the_samples(user):
    run = run_loop(user)
    (attempt,) = run.finish("failed")["attempts"]
    assert attempt["summary"].startswith("the weights became non-finite in step 9; the last finite checkpoint is")
    samples = (run.path / "samples-1-1.jsonl").read_text().splitlines()[8].removeprefix("[9, [").rstrip("]")
    assert f"In step 9, rank 1 had the samples {samples}." in attempt["evidence"]
    assert_only_step_8_is_kept(run)


def test_loop_never_prunes_its_last_finite_checkpoint(user):
    run = run_loop(user, recovery={"on_nan": "report"})
    run.finish("completed")
    assert_only_step_8_is_kept(run)
