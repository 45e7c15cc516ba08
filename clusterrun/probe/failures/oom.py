"""Notice an out-of-memory error, also when the program swallows it."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any, Callable

from ..stacks.snapshots import SEEN_MARK
from ..state import ProbeState
from . import new_errors

_WORDS = re.compile(
    r"(?i)\b(CUDA|HIP|XPU|MPS backend|error:|failure \d+) '?out of memory|^out of memory|can't allocate memory"
    r"|not enough memory:|_ALLOC(ATION)?_FAILED"
)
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


def watch(state: ProbeState, torch: Any) -> list[Callable[..., Any]]:
    """Notice each allocation that fails, on the host or on a device, caught or not. Returns the hooks."""

    def look_at(error: BaseException) -> None:
        # This runs for every RuntimeError in the process, so the usual way out is short.
        message = _message(error)
        if _WORDS.search(message) or "OutOfMemory" in type(error).__name__:
            with contextlib.suppress(Exception):
                _record(state, error, torch)

    return [hook for hook in (new_errors.watch(look_at), look_at, _message) if hook]


def _record(state: ProbeState, error: BaseException, torch: Any) -> None:
    if not is_oom(error) or vars(error).get(SEEN_MARK):
        return
    vars(error)[SEEN_MARK] = True
    handled = sys.exc_info()[1]
    passes_one_on = handled is not None and handled is not error and is_oom(handled)
    state.saw_oom(describe(error), is_new=not passes_one_on, without_gradients=not torch.is_grad_enabled())


def cuda_in_use() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))
