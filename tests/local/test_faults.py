"""Programs that were never changed for clusterrun, each with one real fault."""

import pytest

from tests.support.covering import cases
from tests.support.user import DONE, program, story

SHRUNK = [("out_of_memory", [1], "shrink"), DONE]
FAULTS = {  # the attempts, whether the first hung, and what `explain` must say
    "oom_raised": (SHRUNK, False, "DefaultCPUAllocator"),
    "oom_swallowed": (SHRUNK, True, "swallowed"),
    "oom_skips_batch": (SHRUNK, True, "fell out of step"),
    "device_oom_skips_batch": (SHRUNK, True, "CUDA out of memory"),
    "frozen_forward": ([("hang", [1], "shrink"), DONE], True, "in forward"),
    "holds_gil": ([("hang", [1], "shrink"), DONE], True, "in a forward pass, holding the GIL"),
    "stopped": ([("killed", [1], "restart"), DONE], True, "stopped by a signal"),
    "killed": ([("killed", [1], "restart"), DONE], False, "SIGKILL"),
    "loader_deadlock": ([("data_stall", [1], "restart"), DONE], True, "waiting for its data loader"),
    "never_joins": ([("network", [1], "restart"), DONE], True, "never joined"),
    "ends_early": ([("rank_mismatch", [1], "stop")], False, "began 5 backward passes"),
    "saves_by_its_own_clock": ([("rank_mismatch", [1], "stop")], True, "rank 1: waiting in barrier"),
    "shape_error": ([("error", [1], "stop")], False, "return self.layer(x)"),
    "disk_full": ([("storage", [1], "stop")], False, "No space left on device"),
    "group_timeout": ([("error", [0], "stop")], False, "Raise the process group's timeout"),
}
WATCHDOG = {"step_timeout": "3s", "pause_timeout": "5s", "startup_timeout": "10s"}


def check(run, fault):
    attempts, hung, words = FAULTS[fault]
    status = run.finish("completed" if attempts[-1] == DONE else "failed")
    explanation = run.explain()
    assert story(status) == attempts, explanation
    assert status["attempts"][0]["hung"] == hung, explanation
    assert not status["unseen"]  # though the last attempt never imports torch
    assert words in " ".join(explanation.split())
    if attempts[-1] == DONE:
        assert f"restarted with {4 if attempts[0][2] == 'shrink' else 8}" in run.log(attempt=2)


@pytest.mark.parametrize(
    "fault", cases(FAULTS, exhaustive=["device_oom_skips_batch", "group_timeout", "saves_by_its_own_clock"])
)
def test_cause_culprit_and_action(user, fault):
    job = {"resources": {"tasks_per_node": 2}, "batch": {"size": 8}, "watchdog": WATCHDOG}
    check(user.submit(local=True, command=program("unmodified", fault), **job), fault)


@pytest.mark.parametrize(
    ("launcher", "fault"),
    cases(
        [("spawn", "oom_swallowed"), ("spawn", "killed"), ("torchrun", "frozen_forward"), ("torchrun", "shape_error")],
        always=[("spawn", "oom_swallowed"), ("torchrun", "shape_error")],
    ),
)
def test_a_program_that_makes_its_own_ranks(user, launcher, fault):
    command = program("unmodified", fault, "--spawn")
    if launcher == "torchrun":
        command = program("unmodified", fault).replace("python", "torchrun --nproc-per-node 2", 1)
    check(user.submit(local=True, command=command, launch="self", batch={"size": 8}, watchdog=WATCHDOG), fault)


RESUMING = """
import sys, torch
epoch = int(sys.argv[2]) if sys.argv[1:] else 1
if epoch > 1:
    torch.load(f"exp/epoch-{epoch - 1}.pt")
print("training from epoch", epoch)
"""


def test_a_truncated_checkpoint_falls_back_and_is_kept(user):
    import torch

    (user.folder / "exp").mkdir()
    (user.folder / "train.py").write_text(RESUMING)
    for epoch in (8, 9, 10):
        torch.save(torch.ones(1000), user.folder / f"exp/epoch-{epoch}.pt")
    newest = user.folder / "exp/epoch-10.pt"
    newest.write_bytes(damaged := newest.read_bytes()[:2000])
    resume = {"glob": "exp/epoch-*.pt", "args": "--start-epoch {checkpoint_number_next}"}
    run = user.submit(local=True, command="python train.py", resume=resume, batch={"size": 8})
    status = run.finish("completed")
    assert story(status) == [("bad_checkpoint", [0], "restart"), DONE]
    assert status["batch_size"] == 8
    assert "training from epoch 10" in run.log(attempt=2)
    assert newest.read_bytes() == damaged
