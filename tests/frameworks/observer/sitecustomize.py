"""Loaded into a shipped program from outside: keeps a ledger of the samples in each optimizer step, and stages faults.

STAGED maps an attempt to [what, after which step], for the last rank.
"""

import hashlib
import json
import os
import runpy
import sys
import threading
import time
from pathlib import Path


def observe():
    runpy.run_path(str(Path(__file__).parents[2] / "support/startup/sitecustomize.py"))  # which this file hides
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    run, attempt = Path(os.environ["CLUSTERRUN_RUN_DIR"]), os.environ["CLUSTERRUN_ATTEMPT"]
    fault, after_step = json.loads(os.environ["STAGED"]).get(attempt, (None, None))
    forwarded, accumulated, last_step = [], [], 0

    def place():
        group = torch.distributed
        return (group.get_rank(), group.get_world_size()) if group.is_initialized() else (0, 1)

    def before_forward(module, inputs):
        is_first_layer = isinstance(module, torch.nn.Conv1d) and module.in_channels in (1, 40)
        if not (is_first_layer and torch.is_grad_enabled()):
            return
        # Only a sample's beginning, which no padding reaches, and rounded, as batches differ in the last bit.
        starts = inputs[0].detach()[:, :, : 8 if module.in_channels > 1 else 800].cpu()
        forwarded.append([hashlib.sha1(row.numpy().round(1).tobytes()).hexdigest()[:10] for row in starts])
        rank, ranks = place()
        if last_step == after_step and rank == ranks - 1:
            FAULTS[fault](torch, run / f"waiting-{attempt}")

    def after_backward():
        accumulated.extend(forwarded)
        forwarded.clear()

    def after_optimizer_step(optimizer, *_):
        nonlocal last_step
        last_step = int(next(iter(optimizer.state.values()))["step"])  # Adam's count comes through a checkpoint
        with (run / f"ledger-{attempt}-{place()[0]}.jsonl").open("a") as ledger:
            print(json.dumps([last_step, accumulated]), file=ledger)
        accumulated.clear()
        if fault == "wait":
            # Ranks vote on a stop twice a second. With quicker steps, the run could end before the next vote.
            time.sleep(0.3)

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    register_optimizer_step_post_hook(after_optimizer_step)
    follow(torch.Tensor, "backward", after_backward)
    follow(torch.optim.Optimizer, "zero_grad", accumulated.clear)
    if os.environ.get("PRETEND_GPUS"):  # without a device, DataParallel calls its module directly
        torch.cuda.device_count = lambda: 2


def follow(owner, name, action):
    original = getattr(owner, name)

    def followed(*args, **kwargs):
        original(*args, **kwargs)
        action()

    setattr(owner, name, followed)


def swallow_an_oom_and_hang(torch, _flag):
    try:
        if torch.cuda.is_initialized():
            torch.empty(2**45, dtype=torch.uint8, device="cuda")
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError:
        threading.Event().wait()


def wait_for_the_test(_torch, flag):
    """Until it has put something in the flag."""
    flag.touch()
    while not flag.read_text():
        time.sleep(0.05)


FAULTS = {"oom": swallow_an_oom_and_hang, "wait": wait_for_the_test}

if any(word.endswith("train.py") or "spawn_main" in word for word in sys.orig_argv):
    observe()
