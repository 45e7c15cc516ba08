"""An ordinary DDP program that knows nothing of clusterrun, with one fault or one long, healthy pause.

    unmodified.py WHAT [SECONDS] [--spawn]

WHAT happens at step 5: a fault on rank 1, a pause on rank 0. It says so in the file `staged`.
"""

import os
import sys
from pathlib import Path

if Path("staged").exists():  # a later attempt: what it would train is not in question here
    print("restarted with", os.environ.get("CLUSTERRUN_BATCH_SIZE"))
    sys.exit()

import contextlib
import ctypes
import datetime
import signal
import threading
import time

import quickly  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

WHAT = sys.argv[1]
SECONDS = float(sys.argv[2]) if sys.argv[2:3] and sys.argv[2][0].isdigit() else 0
STEP, STEPS = 5, 10


def staged():
    Path("staged").touch()


def allocate_too_much():
    staged()
    torch.empty(1 << 50)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, fault=None):
        if fault == "frozen_forward":
            staged()
            while True:
                pass
        if fault == "holds_gil":
            staged()
            ctypes.PyDLL(None).sleep(10_000)
        if fault == "shape_error":
            staged()
            x = torch.ones(2, 3)
        return self.layer(x)


class Data(torch.utils.data.Dataset):
    def __init__(self, length, stuck_at):
        self.length, self.stuck_at = length, stuck_at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.stuck_at:
            staged()
            threading.Event().wait()
        return torch.ones(4) * index


def fault_before_forward(fault):
    """Whether the batch is skipped."""
    if fault == "oom_raised":
        allocate_too_much()
    if fault in ("oom_swallowed", "oom_skips_batch", "oom_everywhere"):
        with contextlib.suppress(RuntimeError):
            allocate_too_much()
        if fault == "oom_swallowed":
            time.sleep(10_000)
        return True
    if fault == "device_oom_skips_batch":
        try:
            staged()
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        except torch.cuda.OutOfMemoryError:
            return True
    if fault in ("stopped", "killed"):
        staged()
        os.kill(os.getpid(), signal.SIGSTOP if fault == "stopped" else signal.SIGKILL)
    if fault == "disk_full":
        staged()
        Path("/dev/full").write_text("checkpoint")
    if fault == "saves_by_its_own_clock":
        staged()
        dist.barrier()
    return False


def pause(kind, model):
    if kind == "validation":
        end = time.monotonic() + SECONDS
        with torch.no_grad():
            while time.monotonic() < end:
                model.module(torch.ones(500, 4))
    elif kind == "scoring":
        compute(SECONDS)
    elif kind == "long_save":
        with Path("big.pt").open("wb", buffering=0) as file:
            for _ in range(int(SECONDS * 10)):
                file.write(bytes(50_000))
                time.sleep(0.1)
    print("paused for", kind)


def train(rank):
    if WHAT == "never_joins" and rank == 1:
        staged()
        time.sleep(10_000)
    if WHAT == "pauses":
        compute(SECONDS)  # preparing data
    timeout = datetime.timedelta(seconds=3 if WHAT == "group_timeout" else 1800)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    group = dist.new_group(timeout=timeout) if WHAT == "group_timeout" else None
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    mine = WHAT if rank == 1 or WHAT == "oom_everywhere" else None
    if mine == "ends_early":
        staged()
    data = Data(STEP if mine == "ends_early" else STEPS, STEP if mine == "loader_deadlock" else None)
    loader = torch.utils.data.DataLoader(data, num_workers=int(WHAT == "loader_deadlock"))
    for step, x in enumerate(loader):
        fault = mine if step == STEP else None
        if fault_before_forward(fault):
            continue
        model(x, fault).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if WHAT == "pauses" and 2 <= step <= 5:
            if rank == 0:
                pause(["validation", "validation", "scoring", "long_save"][step - 2], model)
            if step % 2 == 0:  # otherwise the peer waits in its next step
                dist.barrier()
        if WHAT == "group_timeout" and step == STEP:
            dist.barrier()
            compute(60 * (rank == 0))
            dist.barrier(group)
    if WHAT == "oom_everywhere":
        time.sleep(SECONDS)
    if WHAT != "ends_early":
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train(int(os.environ["RANK"]))
