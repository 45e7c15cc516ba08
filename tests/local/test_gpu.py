"""Real CUDA errors and real NCCL hangs, through the whole product. These skip without a GPU."""

import pytest
import torch

from tests.support.experiment import assert_same_experiment
from tests.support.user import DONE, program, story

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPUS < 1, reason="needs a GPU")]
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
SHARING = "NCCL_HOSTID=rank$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 " * (GPUS == 1)
JOB = {
    "resources": {"gpus_per_node": min(GPUS, 2), "tasks_per_node": 2},
    "batch": {"size": 8},
    "checkpoint": {"every": "never"},
    "watchdog": {"step_timeout": "5s", "pause_timeout": "25s"},
}
FAULTS = {
    "oom_swallowed": [("out_of_memory", [1], "shrink"), DONE],
    "oom_skips_batch": [("out_of_memory", [1], "shrink"), DONE],
    "endless_kernel": [("hang", [1], "shrink"), DONE],
    "misses_a_collective": [("hang", [1], "shrink"), DONE],
    "child_evaluates": [DONE],
    "graphs": [DONE],
    "healthy": [DONE],  # a kernel that outlasts step_timeout between steps, and a recompile
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unmodified_program(user, fault):
    run = user.submit(local=True, command=SHARING + program("on_gpu", fault), **JOB)
    status = run.finish("completed")
    print(run.explain())
    assert story(status) == FAULTS[fault]
    assert fault != "graphs" or status["attempts"][0]["steps"] == 110
    assert fault != "misses_a_collective" or run.shows("rank 1: never entered collective", "explain")
    assert any(point.gpu_memory_bytes for point in run.history())


@pytest.mark.parametrize(
    ("fault", "cause"), [("silent_oom", "out_of_memory"), ("raised_oom", "out_of_memory"), ("kill", "killed")]
)
def test_nothing_is_lost(user, undisturbed, fault, cause):
    run = user.submit(local=True, command=SHARING + program("looped", f"1:{fault}:1:10"), **JOB)
    status = run.finish("completed")
    print(run.explain())
    assert [(attempt["cause"], attempt["culprit_ranks"]) for attempt in status["attempts"]] == [
        (cause, [1]),
        (None, []),
    ]
    assert status["attempts"][1]["resumed_step"] == 9
    assert_same_experiment(run, undisturbed)
