"""Read another thread's stack, or the exception that it handles, while the program stands still.

Doing this in ordinary Python code is unsafe in two ways:

- In Python 3.11, `frame.f_back` allocates the caller's frame object, and the allocation can start a garbage collection.
  If a finalizer then gives up the GIL, as a tensor's does, the other thread returns from the function, and Python goes
  on to write into a frame that no longer exists. `sys._current_frames` and `sys._current_exceptions` allocate too, and
  while they hold the lock on the list of threads.
- In every version, the GIL can change hands between two bytecodes. A frame or an exception that we hold at that moment
  keeps its tensors alive after the program has let go of them, and they are later freed on our thread.

So each reading here is a chain of lazy iterators over functions that are written in C, and one call runs the chain. It
executes no bytecode, so the GIL stays with us. It turns the collector off at its start and back at its end, which no
other thread and no fork can therefore see. It lets go of every frame and exception before it ends, and leaves only
names and numbers. **Never put a lambda, a generator or any other Python function into a chain.**
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from itertools import chain, compress, islice, repeat, starmap
from operator import attrgetter, itemgetter, methodcaller
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

from .frames import Frame

SEEN_MARK = "_clusterrun_seen"
# BaseException's own accessors, because a subclass can override the attributes with Python code.
_arguments_of = vars(BaseException)["args"].__get__
_attributes_of = vars(BaseException)["__dict__"].__get__
_caller_of = attrgetter("f_back")
_place_of = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")
_instruction_of = attrgetter("f_lasti")
_function_of = attrgetter("f_code.co_filename", "f_code.co_name")
_has_no_mark = attrgetter("f_trace_lines")


class Stack(NamedTuple):
    frames: list[Frame]  # innermost first
    instruction: int  # the offset in the innermost frame
    new_calls: list[tuple[str, str]]  # file and function of the marked calls that no earlier reading has met


class HandledError(NamedTuple):
    kind: type[BaseException]
    message: str
    address: int


def why_unreadable() -> str | None:
    """Why this interpreter has no safe way to read another thread, if that is so."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return "this Python runs without the GIL"
    if (3, 11) <= sys.version_info[:3] < (3, 11, 1):  # CPython's gh-99729
        return "Python 3.11.0 shows other threads the frames that it is freeing"
    return None


def thread_ids() -> list[int]:
    """The threads that are running Python code."""
    ids: list[int] = []
    _run_atomically(map(ids.extend, _call(sys._current_frames)))
    return ids


def stack_of(thread: int | None, marked: frozenset[str] = frozenset()) -> Stack:
    """The stack of `thread`, which is empty if it runs no Python code.

    Calls of the functions named in `marked` get a mark, by which a later reading tells them from new calls. Addresses
    can't do that, as frames reuse them. The mark is `f_trace_lines`, a flag that only tracers read.
    """
    frames: list[FrameType] = []
    places: list[Frame] = []
    instructions: list[int] = []
    to_mark: list[FrameType] = []
    new_calls: list[tuple[str, str]] = []

    innermost = filter(None, map(methodcaller("get", thread), _call(sys._current_frames)))
    callers = filter(None, map(_caller_of, frames))  # runs on as `frames` grows
    is_marked = map(marked.__contains__, map(itemgetter(2), places))
    unmet = filter(_has_no_mark, to_mark)
    _run_atomically(
        map(frames.append, chain(innermost, callers)),
        map(places.append, map(_place_of, frames)),
        map(instructions.append, map(_instruction_of, islice(frames, 1))),
        map(to_mark.append, compress(frames, is_marked)),
        map(new_calls.append, map(_function_of, unmet)),
        map(setattr, to_mark, repeat("f_trace_lines"), repeat(False)),
        _call(to_mark.clear),
        _call(frames.clear),
    )
    places = [(file, line or 0, function) for file, line, function in places]
    return Stack(places, instructions[0] if instructions else 0, new_calls)


def error_handled_by(thread: int | None) -> HandledError | None:
    """The exception whose `except` or `finally` block `thread` is in. Python 3.10 and later can tell."""
    errors: list[BaseException] = []
    kinds: list[type[BaseException]] = []
    addresses: list[int] = []
    messages: list[str] = []

    first_arguments = map(itemgetter(0), filter(None, map(_arguments_of, errors)))
    _run_atomically(
        map(errors.append, _handled_errors(thread)),
        map(kinds.append, map(type, errors)),
        map(addresses.append, map(id, errors)),
        map(messages.append, filter(_is_instance_of(str), first_arguments)),
        _call(errors.clear),
    )
    if not kinds:
        return None
    return HandledError(kinds[0], messages[0] if messages else "", addresses[0])


def mark_as_seen(error: HandledError, thread: int | None) -> bool:
    """Put a mark on `error`, if `thread` still handles it. Returns whether it had one already."""
    errors: list[BaseException] = []
    attributes: list[dict[str, Any]] = []
    marks: list[bool] = []

    same_error = compress(errors, map(error.address.__eq__, map(id, errors)))
    _run_atomically(
        map(errors.append, _handled_errors(thread)),
        map(attributes.append, map(_attributes_of, same_error)),
        map(marks.append, map(methodcaller("__contains__", SEEN_MARK), attributes)),
        map(methodcaller("setdefault", SEEN_MARK, True), attributes),
        _call(attributes.clear),
        _call(errors.clear),
    )
    return any(marks)


def _handled_errors(thread: int | None) -> Iterator[BaseException]:
    """Lazily, the one exception that `thread` handles, or none."""
    found: Iterator[Any] = map(methodcaller("get", thread), _call(getattr(sys, "_current_exceptions", dict)))
    if sys.version_info < (3, 12):
        found = map(itemgetter(1), filter(None, found))  # out of (type, exception, traceback)
    return filter(_is_instance_of(BaseException), found)


def _is_instance_of(kind: type) -> Callable[[object], bool]:
    return kind.__instancecheck__


def _call(function: Callable[[], Any]) -> Iterator[Any]:
    """Lazily, the result of one call."""
    return starmap(function, [()])


def _run_atomically(*steps: Iterator[object]) -> None:
    """Exhaust `steps` in order, with the collector off and without giving up the GIL."""
    if why_unreadable():
        return
    was_enabled: list[bool] = []
    disable = chain(map(was_enabled.append, _call(gc.isenabled)), _call(gc.disable))
    restore = starmap(gc.enable, compress([()], was_enabled))
    try:
        deque(chain(disable, *steps, restore), maxlen=0)
    finally:
        next(restore, None)  # it has anything left to do only if a step failed, as for lack of memory
