"""Notice an out-of-memory error, also when the program swallows it."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import sys
import threading
from typing import Any

from .state import ProbeState

_WORDS = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC(ATION)?_FAILED", re.IGNORECASE)
# Such a size was read from a buffer that a failed collective left unfilled. No smaller batch would help.
ABSURD_SIZE = r"Tried to allocate (more than 1 ?EB|\d{7,}(\.\d+)? GiB|[\d.]+ [PE]i?B)"
_ABSURD = re.compile(ABSURD_SIZE)


def describe(error: BaseException) -> str:
    return description(type(error), _message(error))


def is_oom(error: BaseException) -> bool:
    return means_oom(type(error), _message(error))


def description(kind: type[BaseException], message: str) -> str:
    return f"{kind.__name__}: {' '.join(message[:500].split())}"


def means_oom(kind: type[BaseException], message: str) -> bool:
    """Whether an exception of this kind and with this message says that memory ran out."""
    if issubclass(kind, MemoryError):
        return True
    text = description(kind, message)
    says_so = "OutOfMemory" in kind.__name__ or (issubclass(kind, RuntimeError) and _WORDS.search(text))
    return bool(says_so) and not _ABSURD.search(text)


def _message(error: BaseException) -> str:
    # Not str(error), which can run the program's code.
    return error.args[0] if error.args and isinstance(error.args[0], str) else ""


def watch_device_errors(state: ProbeState, torch: Any) -> None:
    """Notice each allocation on a device that fails, caught or not: torch makes an exception object for it."""
    # AcceleratorError is for allocations outside torch's own allocator, such as a new context's or a kernel's code.
    for kind in getattr(torch.cuda, "OutOfMemoryError", None), getattr(torch, "AcceleratorError", None):
        if kind is not None:
            _watch_instances(state, kind)


def _watch_instances(state: ProbeState, kind: Any) -> None:
    original = kind.__init__

    def __init__(self: BaseException, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if is_oom(self):
            state.saw_oom(describe(self), is_new=True)

    kind.__init__ = __init__


class HostAllocations:
    """Notices a failed allocation of host memory by the ENOMEM that it leaves in the main thread's errno.

    Torch's CPU allocator raises a plain RuntimeError, which no hook sees.
    """

    def __init__(self, state: ProbeState) -> None:
        self._state = state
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
            slot = self._state.slot
            # CUDA probes the address space, which fails harmlessly; its own errors are seen by their class.
            # The driver starts, as in is_available(), before torch counts CUDA as initialised.
            harmless = cuda_in_use() or (self._has_cuda_driver and not slot.steps)
            if not harmless:
                known = slot.read("oom") if slot.oom_progress == slot.progress else ""
                self._state.saw_oom(known or "an allocation of host memory failed (ENOMEM)", is_certain=False)
        self._reported = failed
        if failed and threading.current_thread() is threading.main_thread():
            self._errno.value = 0  # or the next failure would not show
            self._reported = False


def cuda_in_use() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))
