"""The manual's examples for torchrun, accelerate and deepspeed, on the test cluster, and the advice for a lone rank."""

import re
import shutil

import pytest
import torch

from tests.how_to.examples import PROGRAMS, submit_example
from tests.support.covering import cases
from tests.support.manual import code_blocks

EXAMPLES = {  # the place in the section, and the ranks
    "python": (0, 4),
    "torchrun": (1, 4),
    "accelerate": (2, 4),
    "deepspeed": (3, 2),
}
ADVICE = "set `launch: self`"
needs_nccl_to_fail = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.mark.parametrize("launcher", cases(EXAMPLES, always=["torchrun"]))
def test_all_ranks_find_one_another(slurm, user, launcher):
    if launcher == "deepspeed" and not shutil.which(launcher):
        pytest.skip("needs deepspeed")
    place, ranks = EXAMPLES[launcher]
    example = code_blocks("torchrun, accelerate and deepspeed")[place]
    run = submit_example(user, example, "ranks", local=False)
    (attempt,) = run.finish("completed")["attempts"]

    logs = "".join(run.log(rank=task) for task in range(ranks))
    assert sorted(re.findall(r"rank \d of \d", logs)) == [f"rank {rank} of {ranks}" for rank in range(ranks)]
    assert len(attempt["nodes"]) == ranks // 2


@needs_nccl_to_fail
def test_a_lone_rank_that_fails_to_set_up_ddp_is_advised_and_the_advice_helps(user):
    (example,) = code_blocks("One process, with no DDP")
    run = submit_example(user, example, "ranks", "env.BACKEND=nccl", "launch=ranks", local=True)
    run.finish("failed")
    assert run.shows(ADVICE, "explain")

    user.cli("resume", run.path, "launch=self")
    run.finish("completed")
    assert "rank None of 1" in run.log(attempt=2)


@needs_nccl_to_fail
def test_a_job_that_sets_its_own_rank_is_not_advised(user):
    command = f"RANK=0 WORLD_SIZE=1 BACKEND=nccl python {PROGRAMS / 'ranks.py'}"
    run = user.submit(local=True, command=command, launch="self")
    run.finish("failed")
    assert run.shows("init_process_group", "explain")
    assert not run.shows(ADVICE, "explain")
