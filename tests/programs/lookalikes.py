"""Healthy programs, each with a long stillness that looks like a fault.

lookalikes.py WHAT SECONDS
"""

import contextlib
import mmap
import os
import sys
import time

import quickly  # noqa: F401
import torch
import torch.distributed as dist

WHAT, SECONDS = sys.argv[1], float(sys.argv[2])
RANK = int(os.environ["RANK"])


def wait():
    """On rank 0 alone, for an upload or a lock."""
    time.sleep(SECONDS * (RANK == 0))


def run_out_of_memory():
    with contextlib.suppress(RuntimeError):
        torch.empty(1 << 50)


def train(steps):
    for _ in range(steps):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def searches_for_the_batch_size():
    train(2)
    model.module(torch.ones(64, 4))
    run_out_of_memory()
    wait()


def skips_a_long_utterance_in_validation():
    train(4)
    if RANK == 0:
        with torch.no_grad():
            run_out_of_memory()
    wait()


def falls_back_from_huge_pages():
    train(4)
    with contextlib.suppress(OSError):
        mmap.mmap(-1, 1 << 50)  # ENOMEM
    wait()


def samples_from_the_model_with_gradients_on():
    train(4)
    model.module(torch.ones(2, 4))
    wait()


def breaks_off_after_a_forward_pass():
    for _ in range(1):
        for step in range(9):
            loss = model.module(torch.ones(2, 4)).sum()
            if step == 4:
                break
            loss.backward()
            optimizer.step()
        wait()


def evaluates_through_the_function_that_trains():
    def loss():
        return model.module(torch.ones(2, 4)).sum()

    for step in range(4):
        loss().backward()
        optimizer.step()
        if step == 3:
            loss()
            wait()


def pauses_between_micro_batches():
    for step in range(4):
        for part in range(2):
            model(torch.ones(2, 4)).sum().backward()
            if (step, part) == (3, 0):
                wait()
        optimizer.step()


def pauses_after_a_step_that_overflowed():
    scaler = torch.amp.GradScaler("cpu")
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2, 4)).sum() * (torch.inf if step == 4 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    wait()
    optimizer.zero_grad()


def bypasses_the_backward_hook():
    train(2)
    engine = torch.autograd.Variable._execution_engine
    for _ in range(20):
        loss = model(torch.ones(2, 4)).sum()
        engine.run_backward((loss,), (torch.ones(()),), False, False, (), allow_unreachable=True, accumulate_grad=True)
        optimizer.step()
        time.sleep(SECONDS / 20)


def refreshes_a_preconditioner():
    def refresh(*_):
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            sum(range(500_000))
            time.sleep(0.03)

    train(4)
    with optimizer.register_step_pre_hook(refresh) if RANK == 0 else contextlib.nullcontext():
        train(1)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
globals()[WHAT]()
train(2)
dist.barrier()
dist.destroy_process_group()
