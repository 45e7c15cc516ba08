"""The channel between one process of the program and its worker: a struct in node-local shared memory."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import time
from typing import Mapping

CHANNEL_VARIABLE = "CLUSTERRUN_CHANNEL"
JOB_VARIABLE = "CLUSTERRUN_CHANNEL_JOB"
SUFFIX = ".slot"
STACK_DUMP_SUFFIX = ".stack"  # added to a slot's path
NONE = -1

_PROGRAM_WRITES = (
    "pid",
    "rank",  # NONE until the environment or a process group tells
    "world_size",  # 0 until a process group exists
    "beats",
    "backwards_begun",
    "backwards",
    "optimizer_steps",
    "batches",
    "loader_workers",
    "collectives",
    "position",  # the step number over the whole run, where the program says it
    "total_position",
    "resumed_position",
    "saved_position",
    "rescuable_position",
    "saves",
    "loads",
    "saving",
    "cooperates",  # saves a checkpoint when asked to stop
    "stop_seen",
    "accumulates",
    "inside_step",
    "phase_changes",
    "phase_timeout_ms",
    "ooms",
    "oom_progress",  # `progress` and `passes` as they were at the last OOM
    "oom_passes",
    "samples",
    "forwards",  # forward passes that the sampler met, far fewer than were run
    "new_stacks",
    "frozen_on_cuda",
    "dump_signal",
    "rescues_answered",
    "data_ms",
    "compute_ms",
    "sync_ms",  # backward passes and collectives: the part of a step in which a rank may wait for others
    "other_ms",
)
_WORKER_WRITES = ("stop_requested", "rescues_requested")
_TEXT_BYTES = {
    "activity": 32,
    "call": 64,
    "phase": 128,
    "oom": 512,
    "handling": 512,
    "rescue_failure": 512,
    "metrics": 1024,
    "notes": 4096,
    "stack": 8192,
}


class Slot(ctypes.Structure):
    """Each field has one writer, so neither side takes a lock. A torn text is corrected by the next read."""

    _fields_ = [(name, ctypes.c_int64) for name in _PROGRAM_WRITES + _WORKER_WRITES] + [
        (name, ctypes.c_char * size) for name, size in _TEXT_BYTES.items()
    ]

    def read(self, field: str) -> str:
        return bytes(getattr(self, field)).decode(errors="ignore")

    def write(self, field: str, text: str) -> None:
        setattr(self, field, text.replace("\0", " ").encode(errors="replace")[: _TEXT_BYTES[field] - 1])

    @property
    def progress(self) -> int:
        return int(self.beats + self.backwards + self.optimizer_steps)

    @property
    def passes(self) -> int:
        return int(self.batches + self.forwards)

    @property
    def steps(self) -> int:
        return int(self.beats or self.optimizer_steps or self.backwards)


def channel_of(env: Mapping[str, str]) -> str | None:
    """None in a SLURM job that the program submitted, which inherits the variable but is no part of the run."""
    job = env.get("SLURM_JOB_ID")
    return None if job and job != env.get(JOB_VARIABLE, job) else env.get(CHANNEL_VARIABLE)


def blank() -> Slot:
    return Slot(
        pid=os.getpid(),
        rank=NONE,
        position=NONE,
        total_position=NONE,
        resumed_position=NONE,
        saved_position=NONE,
        rescuable_position=NONE,
        oom_progress=NONE,
    )


def create(folder: str, contents: Slot) -> tuple[Slot, str]:
    """Publish a slot for this process, and return it with its path."""
    path = os.path.join(folder, f"{time.monotonic_ns():020d}-{os.getpid()}{SUFFIX}")
    descriptor = os.open(path + ".new", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    # A write fails cleanly where memory is short; touching a sparse mapping would raise SIGBUS.
    if os.write(descriptor, bytes(contents)) != ctypes.sizeof(Slot):
        raise OSError(f"no room in {folder}")
    # The lock is the sign of life: it ends with the process, and a fork does not inherit it.
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    os.rename(path + ".new", path)
    return mapped(descriptor), path


def mapped(descriptor: int) -> Slot:
    return Slot.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Slot)))


def owner_lives(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False
