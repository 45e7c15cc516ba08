"""Ranks that behave as they do under NCCL: a collective returns at once, and the rank spins where it needs the result.

    as_on_gpus.py WHAT

WHAT happens after step 5 of the first attempt. Gloo carries the collectives, and `fake_nvml` shows the GPU.
"""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

if os.environ["CLUSTERRUN_ATTEMPT"] != "1":
    sys.exit()

import quickly  # noqa: F401
import torch
import torch.distributed as dist

WHAT, RANK = sys.argv[1], int(os.environ["RANK"])
LONG = 8
FOREVER = 10_000


def use_the_gpu(pid):
    Path(os.environ["FAKE_GPU"], str(pid)).touch()


def spin():
    """In one call, at a whole core and without the GIL, as `.item()` does."""
    lock, libc = ctypes.c_int(), ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))


def evaluate():
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        sum(range(500_000))
        time.sleep(0.02)


def child_evaluates():
    if RANK == 0:
        child = subprocess.Popen(["sleep", str(LONG)])  # all its work is on the GPU
        use_the_gpu(child.pid)
        os.waitpid(child.pid, 0)


def thread_evaluates():
    thread = threading.Thread(target=evaluate)
    thread.start()
    thread.join()


def all_spin():
    dist.all_reduce(torch.ones(1), async_op=True)
    spin()


def one_misses_a_sub_groups_collective():
    if RANK == 1:
        time.sleep(FOREVER)
    dist.all_reduce(torch.ones(3), group=pair, async_op=True)  # the stuck collective
    spin()


def slow_rank_hears_of_the_timeout():
    """The lines have the form of ProcessGroupNCCL's."""
    prefix = f"[rank{RANK}]:[E101 10:00:00.0 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank {RANK}]"
    said = f"{prefix} Received a dump signal due to a collective timeout from {{}} and we will try our best to dump."
    if RANK == 0:
        threading.Timer(3, print, [said.format("rank 1")]).start()
        with torch.no_grad():
            while True:
                model.module(torch.ones(100, 4))
    threading.Timer(4, lambda: (print(said.format("this local rank")), os.abort())).start()
    dist.barrier()


sys.modules["_clusterrun_probe.failures.oom"].cuda_in_use = lambda: True
use_the_gpu(os.getpid())
dist.init_process_group("gloo")
pair = dist.new_group([0, 1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=pair)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(1, 9):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    if step == 5:
        globals()[WHAT]()
dist.barrier()
dist.destroy_process_group()
