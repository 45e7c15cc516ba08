"""Trains with Loop, and records every step's samples and the final weights.

looped.py [ATTEMPT:FAULT:RANK:STEP ...]
"""

import json
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import quickly  # noqa: F401
import torch
from torch import nn

from clusterrun.training import Loop

OUT = Path(os.environ["CLUSTERRUN_RUN_DIR"])
ATTEMPT = os.environ["CLUSTERRUN_ATTEMPT"]
SAMPLES, EPOCHS = 100, 3  # with 2 ranks of 8: 7 steps an epoch, the last one short


def run_out_of_memory():
    """A real allocation, under a real cap."""
    if loop.device.type == "cuda":
        torch.empty(2**40, device=loop.device)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**28, hard))
    torch.empty(2**30)


def stage(fault):
    print("staged", fault)
    if fault == "silent_oom":
        try:
            run_out_of_memory()
        except RuntimeError:
            threading.Event().wait()
    elif fault == "raised_oom":
        run_out_of_memory()
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hang":
        threading.Event().wait()


generator = torch.Generator().manual_seed(0)
inputs = torch.randn(SAMPLES, 6, generator=generator)
dataset = torch.utils.data.TensorDataset(torch.arange(SAMPLES), inputs, (inputs.sum(1) > 0).long())
faults = {(a, int(rank), int(step)): fault for a, fault, rank, step in (word.split(":") for word in sys.argv[1:])}

with Loop(batch_size=8) as loop, (OUT / f"samples-{ATTEMPT}-{loop.rank}.jsonl").open("a", buffering=1) as record:
    torch.manual_seed(0)
    model = loop.ddp(nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 2)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    loop.track(model=model, optimizer=optimizer, scheduler=scheduler)
    slow = False
    for step in loop.steps(dataset, epochs=EPOCHS, seed=0):
        seen = []
        fault = faults.get((ATTEMPT, loop.rank, step.number))
        slow |= fault == "slow"  # leaves a test the time to interrupt
        for indices, x, y in step:
            if fault:
                stage(fault)
            seen += indices.tolist()
            loss = nn.functional.cross_entropy(model(x), y)
            step.backward(loss * torch.nan if fault == "nan" else loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        record.write(json.dumps([step.number, seen]) + "\n")
        time.sleep(1.5 * slow)
    if loop.rank == 0:
        weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
        (OUT / "weights.json").write_text(json.dumps(weights.tolist()))
