"""An ordinary DDP program with epochs, validation and a checkpoint of its own, and one thing wrong with it.

    epochs.py WHAT BATCH ACCUMULATION

An epoch has 10 steps of 16 samples on each rank.
"""

import contextlib
import ctypes
import errno
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import quickly  # noqa: F401
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

WHAT, BATCH, ACCUMULATION = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FIRST = os.environ["CLUSTERRUN_ATTEMPT"] == "1"
LONG_SAMPLE = 77
LEAKS = WHAT == "loader_leaks"
kept = []
epoch = 0


class Clips(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if WHAT == "loader_error_is_caught" and (RANK, epoch, index) == (0, 1, 128):
            raise KeyError(index)
        if WHAT == "loader_worker_is_stuck" and FIRST and index == 100:
            threading.Event().wait()  # the worker's line
        if LEAKS:
            kept.append(os.urandom(2**20))
            if len(kept) > 16 * 18:
                raise MemoryError
        return torch.ones(4), index


def batches(loader):
    with contextlib.suppress(KeyError):
        yield from loader


def validate(module):
    size = BATCH if WHAT == "validation_follows_the_batch" else 24
    with torch.no_grad():
        for x, _ in DataLoader([(torch.ones(4), 0)] * 48, size):
            module(x)
            if WHAT.startswith("validation_") and len(x) > 4:
                torch.empty(1 << 50)


def train_on(x, indices):
    loss = model(x).sum()
    if WHAT == "long_sample" and LONG_SAMPLE in indices:
        torch.empty(len(x), 1 << 44)
    if WHAT == "gives_up" and (RANK, epoch) == (1, 1):
        warnings.warn("the loss is growing", stacklevel=1)
        print("REF: he spoke out of memory")
        sys.exit(3)  # the exit's line
    if WHAT == "crashes" and (RANK, epoch) == (1, 1):
        ctypes.string_at(0)  # the crash's line
    if WHAT == "blocks_before_backward" and FIRST and (RANK, epoch) == (1, 1):
        time.sleep(10_000)
    loss.backward()


dist.init_process_group("gloo")
if WHAT == "model_does_not_fit" or (WHAT == "gpu_was_full_once" and FIRST):
    raise RuntimeError("CUDA error: out of memory")
net = torch.nn.Sequential(torch.nn.Linear(4, 1), *[torch.nn.BatchNorm1d(1)] * (WHAT == "validates_alone"))
if Path("last.pt").exists():
    saved = torch.load("last.pt")
    net.load_state_dict(saved["weights"])
    epoch = saved["epoch"] + 1
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
data = Clips(160 * RANKS)
workers = int(LEAKS or WHAT == "loader_worker_is_stuck")
sampler = DistributedSampler(data, shuffle=False)
loader = DataLoader(data, BATCH, sampler=sampler, num_workers=workers, persistent_workers=bool(workers))

for epoch in range(epoch, 3):  # noqa: B020
    for number, batch in enumerate(batches(loader), start=1):
        if WHAT == "skips_a_batch" and (RANK, epoch, number) == (1, 1, 4):
            continue
        train_on(*batch)
        if number % ACCUMULATION == 0:
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.7 * LEAKS)
    if WHAT != "validates_alone":
        validate(net)
    elif RANK == 0:
        validate(model)
    if WHAT == "stale_handle" and FIRST and epoch == 1:
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), "last.pt")
    if RANK == 0:
        torch.save({"weights": net.state_dict(), "epoch": epoch}, "last.pt")
    dist.barrier()
    if WHAT == "stops_early_alone" and RANK == 0:
        break

if WHAT == "stops_early_alone" or (WHAT == "hangs_after_training" and FIRST):
    time.sleep(10_000)
dist.destroy_process_group()
if WHAT == "crashes_at_exit":
    libc = ctypes.CDLL(None)
    libc.on_exit(libc.abort, None)
