"""Be told of each RuntimeError in the process, also one that the program catches at once.

Torch's CPU allocator, cuBLAS and cuDNN report a lack of memory with a plain RuntimeError, from C++, where no wrapper
sees it. From Python 3.12 on, `sys.monitoring` reports every exception. Before that, the only place that each one passes
is `RuntimeError.__init__`, so that is wrapped.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, Callable

from ..imports import after_import

_TRACER = "torch._dynamo.symbolic_convert"
_FREE_TOOL_IDS = (4, 3)  # the others are set aside for debuggers, coverage, profilers and optimizers
# Python refuses to set an attribute of a built-in class, going by one flag of that class.
_HEAP_TYPE = 1 << 9  # up to 3.9, it must be set
_IMMUTABLE_TYPE = 1 << 8  # in 3.10 and 3.11, it must be clear
_WORDS_BEFORE_THE_FLAGS = 21  # in a PyTypeObject of those releases


def watch(tell: Callable[[BaseException], None]) -> Callable[..., Any] | None:
    """Have `tell` called, on the thread that failed, once or more for each error. It must not raise.

    Returns the hook, or None where this Python offers no way.
    """
    return _monitor(tell) if hasattr(sys, "monitoring") else _wrap_init(tell)


def _monitor(tell: Callable[[BaseException], None]) -> Callable[..., Any] | None:
    monitoring: Any = vars(sys)["monitoring"]
    tool = next((number for number in _FREE_TOOL_IDS if monitoring.get_tool(number) is None), None)
    if tool is None:
        return None

    def on_raise(_code: object, _offset: int, error: BaseException) -> None:
        if isinstance(error, RuntimeError):
            tell(error)

    monitoring.use_tool_id(tool, "clusterrun")
    monitoring.register_callback(tool, monitoring.events.RAISE, on_raise)
    monitoring.set_events(tool, monitoring.events.RAISE)
    return on_raise


def _wrap_init(tell: Callable[[BaseException], None]) -> Callable[..., Any] | None:
    if _flags().value != RuntimeError.__flags__:  # a debug build, whose objects are laid out differently
        return None
    original = RuntimeError.__init__

    def __init__(self: RuntimeError, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        tell(self)

    _set_init(__init__)
    after_import(_TRACER, lambda: _unwrap_while_tracing(sys.modules[_TRACER], original))
    return __init__


def _unwrap_while_tracing(module: Any, original_init: Any) -> None:
    """torch.compile can't trace the wrapper, which it meets where compiled code raises a subclass of RuntimeError."""
    tracer: Any = getattr(module, "InstructionTranslator", None)
    if not hasattr(tracer, "run"):
        return
    original_run = tracer.run

    @functools.wraps(original_run)
    def run(*args: Any, **kwargs: Any) -> Any:
        before = RuntimeError.__init__
        _set_init(original_init)
        try:
            return original_run(*args, **kwargs)
        finally:
            _set_init(before)

    tracer.run = run


def _set_init(init: Any) -> None:
    flag = _IMMUTABLE_TYPE if sys.version_info >= (3, 10) else _HEAP_TYPE
    flags = _flags()
    flags.value ^= flag
    try:
        RuntimeError.__init__ = init  # type: ignore[method-assign]
    finally:
        flags.value ^= flag


def _flags() -> ctypes.c_ulong:
    return ctypes.c_ulong.from_address(id(RuntimeError) + _WORDS_BEFORE_THE_FLAGS * ctypes.sizeof(ctypes.c_void_p))
