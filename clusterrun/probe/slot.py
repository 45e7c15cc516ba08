"""The channel between one process of the program and its worker: a struct in node-local shared memory.

The process makes a file in the folder that `CLUSTERRUN_CHANNEL` names, and both sides map it. So counting a step is one
write to memory, and the worker can still read the counts when the process is stuck or dead. `measurements.py` lists the
fields.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import time
from typing import Mapping

from .measurements import COMPUTED, STORED
from .measurements import NONE as NONE

CHANNEL_VARIABLE = "CLUSTERRUN_CHANNEL"
JOB_VARIABLE = "CLUSTERRUN_CHANNEL_JOB"
SUFFIX = ".slot"
STACK_DUMP_SUFFIX = ".stack"  # added to a slot's path

_TEXT_BYTES = {field.name: field.text_bytes for field in STORED if field.text_bytes}


class Slot(ctypes.Structure):
    """Each field has one writer, so neither side takes a lock. A torn text is corrected by the next read."""

    _fields_ = [
        (field.name, ctypes.c_char * field.text_bytes if field.text_bytes else ctypes.c_int64) for field in STORED
    ]

    def read(self, field: str) -> str:
        return bytes(getattr(self, field)).decode(errors="ignore")

    def write(self, field: str, text: str) -> None:
        setattr(self, field, text.replace("\0", " ").encode(errors="replace")[: _TEXT_BYTES[field] - 1])

    def enter_step(self) -> None:
        """The rank is in a step from now until its next progress, or until `leave_step`."""
        self.step_entered_plus_one = self.progress + 1

    def leave_step(self) -> None:
        self.step_entered_plus_one = 0


for _computed in COMPUTED:
    setattr(Slot, _computed.name, property(_computed.formula))


def channel_of(env: Mapping[str, str]) -> str | None:
    """The folder for slots, or None outside a run. A SLURM job that the program submits is outside it too."""
    job = env.get("SLURM_JOB_ID")
    return None if job and job != env.get(JOB_VARIABLE, job) else env.get(CHANNEL_VARIABLE)


def blank() -> Slot:
    return Slot(pid=os.getpid(), **{field.name: field.initial for field in STORED if field.initial})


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
    """The slot in a file. One that an older release made is shorter, and gets zeros for the fields that it lacks."""
    size = os.fstat(descriptor).st_size
    if size < ctypes.sizeof(Slot):
        os.pwrite(descriptor, bytes(ctypes.sizeof(Slot) - size), size)
    return Slot.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Slot)))


def owner_lives(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False
