import pytest

from tests.frameworks import shipped
from tests.frameworks.shipped import RECORDINGS, SHRUNK
from tests.support.user import DONE, story

pytestmark = pytest.mark.timeout(1200)  # each start of the library can take minutes on a busy machine


@pytest.mark.exhaustive
@pytest.mark.long
def test_the_trainer_survives_a_hang_unmodified_and_a_stop_with_the_added_line(user):
    """The line is added between two attempts, which spares a third start of a slow library."""
    folder = shipped.copy_job(user, "huggingface")
    staged = {1: ["oom", 5], 2: ["wait", 6]}
    settings = "vars.save_steps=4", "vars.workers=1", "vars.epochs=1"
    run = shipped.submit(user, folder / "job.yaml", *settings, staged=staged)
    run.await_steps()
    shipped.add_line(folder, "trainer.train(", "from clusterrun.training.huggingface import attach; attach(trainer)")
    shipped.terminate_everything(run, attempt=2)
    status = run.finish("completed")

    assert story(status) == [SHRUNK, ("killed", [], "restart"), DONE]
    assert status["attempts"][0]["hung"] and not status["effective_batch_changed"]
    assert [shipped.first_step(run, attempt) for attempt in (1, 2, 3)] == [1, 6, 8]
    assert [shipped.largest_batch(run, attempt) for attempt in (1, 2, 3)] == [16, 8, 8]
    assert "Saved step 7" in run.explain()
    # The Trainer always fills an epoch's last batches with its first samples: here to 320, 10 x 16 on each rank.
    assert shipped.uses(run) == {1: RECORDINGS - 20, 2: 20}
