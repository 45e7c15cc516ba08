"""Pauses and handled errors. Each gets its seconds, and what is at hand at its place."""

import mmap
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback

import light_work
import torch
import toy

ROUND_SECONDS = 0.25
ALARMING_WORDS = """\
REF: the server ran out of memory and the job was killed
HYP: segmentation fault core dumped no space left on device
WARNING: upload failed (Connection reset by peer), retrying
Last week's run ended with: RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB
Last week's run ended with: NCCL error: unhandled system error; uncorrectable ECC error encountered
slurmstepd: error: *** JOB 1 ON node1 CANCELLED AT 2024-01-01T00:00:00 DUE TO TIME LIMIT ***
best loss so far: nan (inf)"""


def idle(seconds: float, *_: object) -> None:
    time.sleep(seconds)


class OnADevice(torch.nn.Module):
    """Its forward pass takes time and no processor, as one on a GPU may."""

    def forward(self) -> None:
        time.sleep(ROUND_SECONDS)


def validate_at_length(seconds: float) -> None:
    for _ in range(round(seconds / ROUND_SECONDS)):
        OnADevice()()


def write_slowly(seconds: float, *_: object) -> None:
    with tempfile.TemporaryFile(dir=".", buffering=0) as file:
        for _ in range(round(seconds / ROUND_SECONDS)):
            file.write(bytes(2**16))
            time.sleep(ROUND_SECONDS)


def wait_for_a_busy_child(seconds: float) -> None:
    subprocess.run([sys.executable, light_work.__file__, str(seconds)], check=True)


def catch_an_oom(*_: object) -> None:
    try:
        toy.run_out_of_memory(None)
    except RuntimeError:
        traceback.print_exc()


def catch_os_errors(*_: object) -> None:
    """A full disk, and memory that the system refuses."""
    try:
        with open("/dev/full", "wb", buffering=0) as file:  # noqa: PTH123
            file.write(b"metrics")
    except OSError:
        traceback.print_exc()
    try:
        mmap.mmap(-1, 2**60)
    except OSError:
        traceback.print_exc()


def lose_a_child(*_: object) -> None:
    subprocess.run(["bash", "-c", "sh -c 'kill -KILL $$'; exit 1"], check=False)


def lose_a_thread(*_: object) -> None:
    def upload() -> None:
        raise ConnectionResetError(104, "Connection reset by peer")

    thread = threading.Thread(target=upload)
    thread.start()
    thread.join()


def signal_itself(number: int) -> None:
    """As a timer of its own might, with a handler for just that time."""
    handled = []
    before = signal.signal(number, lambda *_: handled.append(number))
    os.kill(os.getpid(), number)
    while not handled:
        time.sleep(0.01)
    signal.signal(number, before)


ODDITIES = {
    "slow start": idle,
    "slow loader": idle,
    "slow step": idle,
    "idle between steps": idle,
    "long validation": validate_at_length,
    "slow save": write_slowly,
    "rank 0 works alone": light_work.work_for,
    "busy subprocess": wait_for_a_busy_child,
    "OOM, retried": catch_an_oom,
    "OOM in validation": catch_an_oom,
    "OOM in a search": catch_an_oom,
    "OOM, batch skipped": lambda *_: toy.run_out_of_memory(None),  # the program's own loop catches it
    "infinite loss": lambda _, loss: loss.mul_(torch.inf),
    "caught OSError": catch_os_errors,
    "alarming words": lambda *_: print(ALARMING_WORDS, file=sys.stderr, flush=True),
    "failed subprocess": lose_a_child,
    "failed thread": lose_a_thread,
    "own SIGUSR1": lambda *_: signal_itself(signal.SIGUSR1),
    "own SIGTERM": lambda *_: signal_itself(signal.SIGTERM),
}
