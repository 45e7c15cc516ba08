"""Each framework, unchanged and with no key in its job file, meets each fault at each place. It loses nothing."""

import itertools

import pytest

from tests.frameworks import toys
from tests.support.covering import cases
from tests.support.user import DONE, story

pytestmark = pytest.mark.timeout(1200)  # each start of a library can take minutes on a busy machine

RECOVERIES = {
    "swallowed OOM": ("out_of_memory", "shrink"),
    "raised OOM": ("out_of_memory", "shrink"),
    "kill": ("killed", "restart"),
    "planned stop": ("killed", "restart"),
}
# A fault for each of the four places. Each framework meets each fault, with the raised OOMs of test_unchanged.py.
MIXED = {
    "speechbrain": ["swallowed OOM", "kill", "raised OOM", "planned stop"],
    "lightning": ["raised OOM", "planned stop", "swallowed OOM", "kill"],
    "trainer": ["planned stop", "swallowed OOM", "kill", "swallowed OOM"],
}


@pytest.mark.long
@pytest.mark.parametrize("framework", toys.FRAMEWORKS)
def test_one_fault_after_another_costs_no_step_and_changes_no_weight(user, framework):
    assert_nothing_is_lost(user, framework, MIXED[framework])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("framework", "fault"), list(itertools.product(toys.FRAMEWORKS, RECOVERIES)))
def test_a_fault_at_each_place_costs_no_step_and_changes_no_weight(user, framework, fault):
    assert_nothing_is_lost(user, framework, [fault] * 4)


def assert_nothing_is_lost(user, framework, faults):
    first_of_epoch_2 = toys.STEPS_IN_AN_EPOCH[framework] + 1
    places = [("last", 2), ("first", first_of_epoch_2), ("epoch's end", 2), ("validation", 3)]
    staged = [[fault, *place] for fault, place in zip(faults, places, strict=True)]
    # The ranks vote on a stop only twice a second, and quick steps would be past the next place by then.
    slowed = {str(attempt): 0.2 for attempt, fault in enumerate(faults, start=1) if fault == "planned stop"}
    run, toy = toys.submit(user, framework, *staged, seconds_in_attempt=slowed)
    status = run.finish("completed")

    assert [(cause, action) for cause, _, action in story(status)[:-1]] == [RECOVERIES[fault] for fault in faults]
    assert story(status)[-1] == DONE
    assert toy.redone() == [0, 0, 0, 0]
    toy.assert_ends_like(toys.plain_run(user, framework))
    assert [attempt["started_over"] for attempt in status["attempts"][1:]] == [False] * 4
    assert not status["effective_batch_changed"] and toys.notes(status) == ""
    for fault, attempt in zip(faults, status["attempts"], strict=False):
        assert fault != "swallowed OOM" or "the limit after an OOM" in attempt["evidence"][0]

    parts = [2 ** sum("OOM" in fault for fault in faults[:earlier]) for earlier in range(5)]
    assert [toy.largest_pass(attempt) for attempt in (1, 2, 3, 4, 5)] == [32 // each for each in parts]
    assert max(toy.lines("validation", 5)) == 32 // parts[-1]
    assert status["parts"] == parts[-1]
    if parts[2] > 1:
        assert run.shows(f"at batch {32 // parts[2]} x {2 * parts[2]}", "status")


@pytest.mark.parametrize(
    ("framework", "ranks"),
    cases(itertools.product(toys.FRAMEWORKS, [1, 2]), always=[("speechbrain", 2), ("lightning", 1), ("trainer", 1)]),
)
def test_an_undisturbed_run_is_the_plain_one_to_the_last_bit(user, framework, ranks):
    """With dropout, so that one random number more or less would show. Our checkpoints stay out of its folder."""
    options = {"dropout": 0.2, "batch_norm": ranks == 1}  # test_unchanged.py has the same plain run of one rank
    run, toy = toys.submit(user, framework, ranks=ranks, job={"checkpoint": {"every": 2, "keep": 2}}, **options)
    status = run.finish("completed")
    plain = toys.plain_run(user, framework, ranks, **options)

    assert toy.result() == plain.result() and toy.final_steps() == plain.final_steps()
    assert len(list(toy.folder.glob("exp/*"))) == len(list(plain.folder.glob("exp/*")))
    assert len([path for path in run.path.glob("checkpoints/fit-1/step-*") if "own" not in path.name]) == 2
    assert status["attempts"][0]["last_step"] == 4 * toys.STEPS_IN_AN_EPOCH[framework]
    assert toys.notes(status) == ""
