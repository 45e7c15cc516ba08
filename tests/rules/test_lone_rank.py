"""`launch: self` is advised only where the RANK=0 that clusterrun set can be why DDP's set-up was tried."""

import pytest

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.log_text import examine
from clusterrun.rules.diagnosis.lone_rank import advice_for_a_lone_rank
from clusterrun.rules.diagnosis.signatures import Signatures

IN_THE_SETUP = """Traceback (most recent call last):
  File "train.py", line 84, in <module>
    setup()
  File "/lib/torch/distributed/distributed_c10d.py", line 2553, in init_process_group
    default_pg, _ = _new_process_group_helper(
RuntimeError: Distributed package doesn't have NCCL built in"""
ELSEWHERE = """Traceback (most recent call last):
  File "train.py", line 90, in <module>
    model = DistributedDataParallel(model)
ValueError: Default process group has not been initialized, please make sure to call init_process_group."""
SPAWNED = IN_THE_SETUP.replace("train.py", "/lib/torch/multiprocessing/spawn.py")


def advice(*, cause=Cause.ERROR, traceback=IN_THE_SETUP, ours=True, ranks=1, steps=0, log=""):
    heartbeats = [Heartbeat(rank, 0, steps=steps, exit_code=1) for rank in range(ranks)]
    evidence = Evidence(heartbeats, {0: examine([log], Signatures())}, is_one_rank_of_ours=ours)
    return advice_for_a_lone_rank(Diagnosis(cause, "", traceback=traceback, advice="Mend it."), evidence)


@pytest.mark.parametrize("cause", [Cause.ERROR, Cause.NETWORK])
def test_it_is_advised_before_the_usual_advice(cause):
    assert "`launch: self`" in advice(cause=cause)
    assert advice(cause=cause).endswith("Otherwise: Mend it.")


LOOKALIKES = {
    "several ranks, or launch: self already": {"ours": False},
    "the program has made ranks of its own": {"ranks": 2},
    "it has spawned one": {"traceback": SPAWNED},
    "torchrun has set RANK": {"log": "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "},
    "it has trained already": {"steps": 5},
    "the error only names the function": {"traceback": ELSEWHERE},
    "the node is at fault": {"cause": Cause.HARDWARE},
}


@pytest.mark.parametrize("case", LOOKALIKES)
def test_a_lookalike_is_not(case):
    assert advice(**LOOKALIKES[case]) == ""
