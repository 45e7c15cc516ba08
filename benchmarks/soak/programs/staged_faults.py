"""The faults that a rank brings on itself. Each gets its seeded share, and what is at hand at its place."""

import io
import os
import signal
import threading
from pathlib import Path
from typing import BinaryIO

import torch
import toy


def die_in_the_save(share: float, contents: object, target: str | Path | BinaryIO) -> None:
    whole = io.BytesIO()
    torch.save(contents, whole)
    part = whole.getvalue()[: int(share * whole.tell())]
    if isinstance(target, str | Path):
        Path(target).write_bytes(part)
    else:
        target.write(part)
        target.flush()
    os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {
    "swallowed OOM": lambda *_: toy.swallow_an_oom_and_hang(None),
    "raised OOM": lambda *_: toy.run_out_of_memory(None),
    "hang": lambda *_: threading.Event().wait(),
    "stuck loader": lambda *_: threading.Event().wait(),
    "SIGSTOP": lambda *_: os.kill(os.getpid(), signal.SIGSTOP),
    "SIGKILL": lambda *_: os.kill(os.getpid(), signal.SIGKILL),
    "SIGKILL in a save": die_in_the_save,
}
