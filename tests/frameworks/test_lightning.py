import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from clusterrun.probe.frameworks.lightning.resuming import is_older
from tests.frameworks import shipped
from tests.frameworks.shipped import RECORDINGS, SHRUNK
from tests.support.user import DONE, story
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1200)  # each start of the library can take minutes on a busy machine


def assert_lightning_has_no_way_to_requeue(run):
    """It does that from a handler for SIGUSR1, which it has set by the first step."""
    for process in shipped.program_processes(run):
        caught = int(re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1], 16)
        assert "SLURM_NTASKS" in process.environ()  # what Lightning takes for its cue
        assert not caught >> (signal.SIGUSR1 - 1) & 1


@pytest.mark.exhaustive
@pytest.mark.long
def test_an_unmodified_program_on_two_nodes_survives_a_hang_and_leaves_requeueing_to_us(slurm, user):
    folder = shipped.copy_job(user, "lightning")
    resources = "resources.nodes=2", "resources.tasks_per_node=1", "resources.memory=8G"
    run = shipped.submit(user, folder / "job.yaml", *resources, staged={1: ["oom", 12], 2: ["wait", 14]}, local=False)
    shipped.await_waiting(run, attempt=2)
    assert_lightning_has_no_way_to_requeue(run)
    shipped.release(run, attempt=2)
    status = run.finish("completed")

    assert story(status) == [SHRUNK, DONE]
    assert status["attempts"][0]["hung"] and not status["effective_batch_changed"]
    assert (shipped.first_step(run, 2), shipped.largest_batch(run, 2)) == (13, 8)
    assert shipped.uses(run) == {2: RECORDINGS}
    assert (slurm.all_jobs(), slurm.job(1, "RestartCnt")) == (["1"], "0")


@pytest.mark.long
def test_with_the_callback_and_ranks_of_its_own_it_survives_a_hang_and_preemption_in_mid_epoch(slurm, user):
    folder = shipped.copy_job(user, "lightning")
    shipped.add_line(
        folder, "trainer = ", "from clusterrun.training.lightning import Callback; callbacks += [Callback()]"
    )
    slurm.run("scontrol", "update", "PartitionName=low", "GraceTime=120")
    settings = "launch=self", "checkpoint.every=4", "vars.workers=1", "resources.partition=low", "resources.memory=16G"
    run = shipped.submit(user, folder / "job.yaml", *settings, staged={1: ["oom", 5], 2: ["wait", 12]}, local=False)
    shipped.await_waiting(run, attempt=2)
    assert_lightning_has_no_way_to_requeue(run)
    urgent = slurm.run("sbatch", "--parsable", "-phigh", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")
    until(lambda: any(rank.terminated for rank in run.ranks(attempt=2)))
    shipped.release(run, attempt=2)
    status = run.finish("completed")

    assert story(status) == [SHRUNK, ("preempted", [], "restart"), DONE]
    assert shipped.first_step(run, 2) == 6
    assert shipped.first_step(run, 3) == max(shipped.ledger(run, 2)) + 1 == 14
    assert [shipped.largest_batch(run, attempt) for attempt in (1, 2, 3)] == [16, 8, 8]
    assert shipped.uses(run) == {2: RECORDINGS}
    assert len(list(run.path.glob("exp/*-clusterrun.ckpt"))) == 3  # checkpoint.keep
    assert (slurm.all_jobs(), slurm.job(1, "RestartCnt")) == (["1", urgent], "1")


def test_a_given_checkpoints_step_is_read_without_running_its_pickle(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"epoch": 1, "global_step": 300, "hyper_parameters": Trap()}, tmp_path / "own.ckpt")
    assert [is_older(tmp_path / "own.ckpt", SimpleNamespace(step=step)) for step in (299, 300)] == [False, True]
    assert not (tmp_path / "sprung").exists()
