"""Notice an out-of-memory error, also when the program swallows it."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import sys
import threading
from typing import Any

from .agent import Agent

_WORDS = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC(ATION)?_FAILED", re.IGNORECASE)
# Such a size was read from a buffer that a failed collective left unfilled. No smaller batch would help.
ABSURD_SIZE = r"Tried to allocate (more than 1 ?EB|\d{7,}(\.\d+)? GiB|[\d.]+ [PE]i?B)"
_ABSURD = re.compile(ABSURD_SIZE)


def describe(error: BaseException) -> str:
    # Not str(error): that would run the program's code on the probe's thread.
    message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    return f"{type(error).__name__}: {' '.join(message[:500].split())}"


def is_oom(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    text = describe(error)
    says_so = "OutOfMemory" in type(error).__name__ or (isinstance(error, RuntimeError) and _WORDS.search(text))
    return bool(says_so) and not _ABSURD.search(text)


def watch_device_errors(agent: Agent, torch: Any) -> None:
    """Torch makes an instance of one of these for every device allocation that fails, caught or not."""
    # The second is for allocations outside torch's own allocator, such as a new context's or a kernel's code.
    for kind in getattr(torch.cuda, "OutOfMemoryError", None), getattr(torch, "AcceleratorError", None):
        if kind is not None:
            _watch_instances(agent, kind)


def _watch_instances(agent: Agent, kind: Any) -> None:
    original = kind.__init__

    def __init__(self: BaseException, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if is_oom(self):
            agent.saw_oom(describe(self))

    kind.__init__ = __init__


def handled_exception(thread: int | None) -> BaseException | None:
    """The exception whose `except` or `finally` block a thread is in. Python 3.10 and later can tell."""
    current: Any = getattr(sys, "_current_exceptions", dict)
    held = current().get(thread)
    error: BaseException | None = held[1] if isinstance(held, tuple) else held
    return error


class HostAllocations:
    """Torch's CPU allocator raises a plain RuntimeError, which no hook sees. It does leave ENOMEM in errno."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._errno = ctypes.c_int(0)
        locate = getattr(ctypes.CDLL(None), "__errno_location", None)
        # Only the main thread's errno is sure to outlive us.
        if locate is not None and threading.current_thread() is threading.main_thread():
            locate.restype = ctypes.c_void_p
            self._errno = ctypes.c_int.from_address(locate())
        self._reported = self._errno.value == errno.ENOMEM
        self._has_cuda_driver = os.path.exists("/dev/nvidiactl")

    def check(self) -> None:
        failed = self._errno.value == errno.ENOMEM
        if failed and not self._reported:
            slot = self._agent.slot
            # CUDA probes the address space, which fails harmlessly; its own errors are seen by their class.
            # The driver starts, as in is_available(), before torch counts CUDA as initialised.
            harmless = cuda_in_use() or (self._has_cuda_driver and not slot.steps)
            if not harmless and slot.oom_progress != slot.progress:
                self._agent.saw_oom("an allocation of host memory failed (ENOMEM)")
        self._reported = failed


def cuda_in_use() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))
