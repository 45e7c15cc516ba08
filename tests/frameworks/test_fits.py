"""Which fit a restarted program is at, and what that fit's folder gives it to go on from."""

import json

import pytest
import torch

from clusterrun.probe.frameworks.batch_plan import JobBatch, Loader, plan_batches
from clusterrun.probe.frameworks.saving.fit_folder import Entry, FitFolder, claim_a_number, read_fits
from clusterrun.probe.frameworks.saving.identity import Fit, Identity, earlier_fit


def identity(text):
    return Identity(*text[:4], text[4:])


def fit(number, text, *, attempt=1, done=False):
    """`text` is the kind, the folder, the weights and the setup, a letter each. A fifth is another tuning."""
    return Fit(number, identity(text), attempt, 0, 10 if done else None)


FOLDS = [fit(1, "kaw1", done=True), fit(2, "kbw2")]
CASES = {  # the run's fits; what the program is at in attempt 2; the fit that it resumes
    "the only one, in a new folder and unseeded": ([fit(1, "kaws")], "kbxs", 1),
    "the only one, with a seed from the clock": ([fit(1, "kaws")], "kaxt", 1),
    "a sweep's next trial, with another learning rate": ([fit(1, "kaws")], "kawtu", None),
    "another model": ([fit(1, "kaws")], "jaws", None),
    "a finished one, begun again": ([fit(1, "kaws", done=True)], "kbws", 1),
    "the fold after a finished one": ([fit(1, "kaw1", done=True)], "kaw2", None),
    "the first fold again": (FOLDS, "kcw1", 1),
    "the second fold, the first being skipped": (FOLDS, "kcw2", 2),
    "the second fold, unseeded": (FOLDS, "kcx2", 2),
    "a third fold": (FOLDS, "kcw3", None),
    "folds that only their folders tell apart": ([fit(1, "kaws", done=True), fit(2, "kbws")], "kbws", 2),
    "folds that nothing tells apart": ([fit(1, "kaws", done=True), fit(2, "kaws")], "kaws", None),
    "seeds that only their weights tell apart": ([fit(1, "kaws", done=True), fit(2, "kaxs")], "kaxs", 2),
    "a finished one, unseeded and in a new folder": ([fit(1, "kaws", done=True)], "kbxs", None),
    "one that this attempt has been through": ([fit(1, "kaws", attempt=2, done=True)], "kaws", None),
    "a second stage of another kind": ([fit(1, "kaws", attempt=2, done=True), fit(2, "jaws")], "jaxs", 2),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fit_resumes_the_right_one_or_none(case):
    fits, now, expected = CASES[case]
    found = earlier_fit(identity(now), 2, fits)
    assert (found and found.number) == expected


def test_a_person_who_resumes_the_run_may_change_its_learning_rate():
    assert earlier_fit(identity("kawtu"), 2, [fit(1, "kaws")], resumed_after=1).number == 1


@pytest.fixture
def folder(tmp_path):
    return FitFolder(tmp_path, claim_a_number(tmp_path))


def write(parent):
    torch.save({"weight": torch.rand(100)}, parent / "model.pt")
    return parent / "model.pt"


def add(folder, step, writer=write, confirm=lambda: None):
    folder.add(Entry(1, step, False, step), writer, confirm, keep=2)


def test_the_newest_whole_checkpoint_is_taken_whoever_wrote_it(folder, tmp_path):
    told = []
    for step in 1, 2, 3:
        add(folder, step)
    folder.add_own(Entry(1, 3, True, 3), write(tmp_path))
    assert folder.newest(told.append).path == str(tmp_path / "model.pt")

    write(tmp_path)  # by another run, or another fold
    newest = folder.newest(told.append)
    assert (newest.step, told) == (3, [])

    with open(newest.path, "r+b") as file:  # noqa: PTH123
        file.truncate(500)
    assert folder.newest(told.append).step == 2 and "is damaged" in told[0]
    assert not list(folder.path.glob("step-1.*"))


def cut_short(parent):
    path = write(parent)
    path.write_bytes(path.read_bytes()[:-30])
    return path


def changed_meanwhile():
    raise RuntimeError("changed")


@pytest.mark.parametrize("fault", [{"writer": cut_short}, {"confirm": changed_meanwhile}])
def test_a_checkpoint_that_fails_its_check_does_not_count(folder, fault):
    add(folder, 1)
    with pytest.raises(Exception, match=r"zip|changed"):
        add(folder, 2, **fault)
    assert [path.name for path in folder.path.iterdir()] == ["step-1.attempt-1.commit-1"]


def test_a_second_rank_does_not_write_the_same_commit_again(folder):
    add(folder, 1)
    add(folder, 1, writer=lambda _: pytest.fail("it was written twice"))


def test_a_later_format_is_refused_by_name(folder, tmp_path):
    folder.record(fit(1, "kaws"))
    assert read_fits(tmp_path) == [fit(1, "kaws")]
    (folder.path / "fit.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(RuntimeError, match="a later release"):
        read_fits(tmp_path)


FIRST = plan_batches(JobBatch(16, 1, 1, 1, False), 4, Loader(16, 100, 2), {}, asked=False, can_cut=True)
PLANS = {  # whether the command leaves the growth to us; the program's accumulation and loader; accumulation and parts
    "both placeholders work": (False, 2, Loader(8, 200, 2), (2, 1)),
    "only the size is passed": (True, 4, Loader(8, 200, 2), (8, 1)),
    "the size has no effect": (False, 8, Loader(16, 100, 2), (4, 2)),
    "other ranks make the loaders incomparable": (False, 8, Loader(16, 100, 4), (8, 1)),
}


@pytest.mark.parametrize("case", PLANS)
def test_what_a_shrink_from_16_to_8_comes_to(case):
    must_grow, own, loader, expected = PLANS[case]
    assert FIRST.accumulation == 4  # the program's own stands, whatever the job file says
    plan = plan_batches(JobBatch(8, 2, 1, 2, must_grow), own, loader, FIRST.as_json(), asked=False, can_cut=True)
    assert plan[:2] == expected
