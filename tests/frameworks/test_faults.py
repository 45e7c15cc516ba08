"""Each framework, unchanged and with no key in its job file, meets each fault at each place. It loses nothing."""

import pytest

from tests.frameworks import toys
from tests.support.user import DONE, story

pytestmark = pytest.mark.timeout(1200)  # each start of a library can take minutes on a busy machine

RECOVERIES = {
    "swallowed OOM": ("out_of_memory", "shrink"),
    "raised OOM": ("out_of_memory", "shrink"),
    "kill": ("killed", "restart"),
    "planned stop": ("killed", "restart"),
}


@pytest.mark.parametrize("fault", RECOVERIES)
@pytest.mark.parametrize("framework", toys.FRAMEWORKS)
def test_a_fault_at_each_place_costs_no_step_and_changes_no_weight(user, framework, fault):
    first_of_epoch_2 = toys.STEPS_IN_AN_EPOCH[framework] + 1
    places = [("last", 2), ("first", first_of_epoch_2), ("epoch's end", 2), ("validation", 3)]
    # The ranks vote on a stop only twice a second, and quick steps would be past the next place by then.
    seconds = 0.2 if fault == "planned stop" else 0
    run, toy = toys.submit(user, framework, *([fault, *place] for place in places), seconds=seconds)
    status = run.finish("completed")

    assert [(cause, action) for cause, _, action in story(status)[:-1]] == [RECOVERIES[fault]] * 4
    assert story(status)[-1] == DONE
    assert toy.redone() == [0, 0, 0, 0]
    toy.assert_ends_like(toys.plain_run(user, framework))
    assert [attempt["started_over"] for attempt in status["attempts"][1:]] == [False] * 4
    assert not status["effective_batch_changed"] and toys.notes(status) == ""
    if fault == "swallowed OOM":
        assert all("the limit after an OOM" in attempt["evidence"][0] for attempt in status["attempts"][:-1])
    if "OOM" in fault:
        assert [toy.largest_pass(attempt) for attempt in (1, 2, 3, 4, 5)] == [32, 16, 8, 4, 2]
        assert max(toy.lines("validation", 5)) == 2
        assert status["parts"] == 16 and run.shows("at batch 8 x 8", "status")


@pytest.mark.parametrize("framework", toys.FRAMEWORKS)
def test_an_undisturbed_run_is_the_plain_one_to_the_last_bit(user, framework):
    """With dropout, so that one random number more or less would show. Our checkpoints stay out of its folder."""
    run, toy = toys.submit(user, framework, dropout=0.2, job={"checkpoint": {"every": 2, "keep": 2}})
    status = run.finish("completed")
    plain = toys.plain_run(user, framework, dropout=0.2)

    assert toy.result() == plain.result() and toy.final_steps() == plain.final_steps()
    assert len(list(toy.folder.glob("exp/*"))) == len(list(plain.folder.glob("exp/*")))
    assert len([path for path in run.path.glob("checkpoints/fit-1/step-*") if "own" not in path.name]) == 2
    assert status["attempts"][0]["last_step"] == 4 * toys.STEPS_IN_AN_EPOCH[framework]
    assert toys.notes(status) == ""
