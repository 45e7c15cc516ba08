import pytest

from tests.frameworks import shipped
from tests.frameworks.shipped import RECORDINGS, SHRUNK
from tests.support.user import DONE, story


@pytest.mark.exhaustive
@pytest.mark.long
def test_spawned_ranks_resume_by_epoch_at_half_the_duration_and_say_that_the_effective_batch_changed(user):
    folder = shipped.copy_job(user, "icefall")
    run = shipped.submit(user, folder / "job.yaml", staged={1: ["oom", 12]})
    status = run.finish("completed")

    assert story(status) == [SHRUNK, DONE]
    assert (status["batch_size"], status["effective_batch_changed"]) == (4, True)
    assert shipped.largest_batch(run, 2) < shipped.largest_batch(run, 1)
    assert "epoch 1," not in run.log(attempt=2) and "epoch 2," in run.log(attempt=2)
    # The ranks share the epoch's data between them, as they would not if lhotse found RANK set.
    seen = [sample for batches in shipped.ledger(run, 2).values() for batch in batches for sample in batch]
    assert len(set(seen)) == RECORDINGS and len(seen) < 1.1 * RECORDINGS
