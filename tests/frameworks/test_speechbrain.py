import pytest

from tests.frameworks import shipped
from tests.frameworks.shipped import RECORDINGS, SHRUNK
from tests.support.user import DONE, story


@pytest.mark.exhaustive
@pytest.mark.long
def test_an_unmodified_recipe_survives_a_hang_and_a_stop_and_uses_each_sample_once_an_epoch(user):
    folder = shipped.copy_job(user, "speechbrain")
    staged = {1: ["oom", 5], 2: ["wait", 12]}
    run = shipped.submit(user, folder / "job.yaml", "checkpoint.every=4", "vars.workers=1", staged=staged)
    shipped.terminate_everything(run, attempt=2)
    status = run.finish("completed")

    assert story(status) == [SHRUNK, ("killed", [], "restart"), DONE]
    assert status["attempts"][0]["hung"] and not status["effective_batch_changed"]
    assert [shipped.first_step(run, attempt) for attempt in (1, 2, 3)] == [1, 6, max(shipped.ledger(run, 2)) + 1]
    assert [shipped.largest_batch(run, attempt) for attempt in (1, 2, 3)] == [16, 8, 8]
    assert max(shipped.ledger(run, 3)) == 2 * shipped.STEPS_IN_AN_EPOCH
    assert shipped.uses(run) == {2: RECORDINGS}
    assert "Saved step 5" in run.explain()


def test_data_parallel_with_the_added_line_and_batches_filled_by_duration(user):
    folder = shipped.copy_job(user, "speechbrain")
    placeholders = "--batch_size {batch_size} --grad_accumulation_factor {accumulation}"
    shipped.replace_in(folder / "data_parallel.yaml", "--batch_size 32", placeholders)
    shipped.add_line(folder, "brain.fit(", "from clusterrun.training.speechbrain import attach; attach(brain)")
    shipped.replace_in(
        folder / "train.py",
        'hparams["train_loader"]',
        '{"batch_sampler": sb.dataio.sampler.DynamicBatchSampler(corpus.train, hparams["batch_size"], '
        "bucket_boundaries=[1, 2, 3], lengths_list=[r.path.stat().st_size / 8000 for r in corpus.train])}",
    )
    settings = "batch.size=32", "checkpoint.every=4", "resources.gpus_per_node=0", "env.PRETEND_GPUS=1"
    run = shipped.submit(user, folder / "data_parallel.yaml", *settings, staged={1: ["oom", 5]})
    status = run.finish("completed")

    assert story(status) == [("out_of_memory", [0], "shrink"), DONE]
    assert shipped.first_step(run, 2) == 6
    assert shipped.largest_batch(run, 2) < shipped.largest_batch(run, 1)
    assert shipped.uses(run) == {2: RECORDINGS}
