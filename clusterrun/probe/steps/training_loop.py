"""Tells whether a rank has left its training loop for good, as after an early stop.

The loop is every `for` and `while` around the last backward pass, in any function on the way to it. They are found in
the bytecode, which unlike the source file can't have changed since the program began.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple, Sequence, Tuple

from ..stacks.frames import Frame

Call = Tuple[CodeType, int]  # a function's code, and the offset of the instruction that it is at


class _Surroundings(NamedTuple):
    line: int
    loop: range  # the lines of the loops around it; empty if there are none
    innermost_loop: range


def calls_to(frame: Any) -> list[Call]:
    """All that lead to `frame`, innermost first. The list keeps no frame, and so no tensor, alive."""
    calls = []
    while frame is not None:
        calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return calls


def has_left(training: Sequence[Call], stack: Sequence[Frame]) -> bool:
    """Whether `stack` is outside all the loops that were around the `training` calls. False where that is unclear."""
    calls = training[::-1]
    for depth, ((code, offset), (file, line, function)) in enumerate(zip(calls, reversed(stack))):
        then = _surroundings(code, offset)
        if (file, function) != (code.co_filename, code.co_name) or line in then.loop:
            return False
        if line != then.line:
            return any(_surroundings(*call).loop for call in calls[depth:])
    return False


def has_left_the_innermost(training: Sequence[Call], stack: Sequence[Frame]) -> bool:
    """Whether `stack` is outside the innermost of those loops, as after a `break`. False where that is unclear."""
    calls = training[::-1]
    in_loops = [depth for depth, call in enumerate(calls) if _surroundings(*call).loop]
    for depth, ((code, offset), (file, line, function)) in enumerate(zip(calls, reversed(stack))):
        then = _surroundings(code, offset)
        if not in_loops or (file, function) != (code.co_filename, code.co_name):
            return False
        if depth == in_loops[-1]:
            return line not in then.innermost_loop
        if line != then.line:
            return True
    return False


@functools.lru_cache(maxsize=256)
def _surroundings(code: CodeType, offset: int) -> _Surroundings:
    line_starts = [(start, line) for start, line in dis.findlinestarts(code) if line]
    jumps = [each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs]
    loops = [range(jump.argval, jump.offset + 1) for jump in jumps if jump.argval <= offset <= jump.offset]
    innermost = [loop for loop in loops if loop.start == max(each.start for each in loops)]
    return _Surroundings(
        _line_at(offset, line_starts), _lines_of(loops, line_starts), _lines_of(innermost, line_starts)
    )


def _lines_of(loops: Sequence[range], line_starts: Sequence[tuple[int, int]]) -> range:
    lines = [line for start, line in line_starts if any(start in loop for loop in loops)]
    # The jump back to the head of a `for` lands in the middle of its line.
    lines += [_line_at(loop.start, line_starts) for loop in loops]
    return range(min(lines), max(lines) + 1) if lines else range(0)


def _line_at(offset: int, line_starts: Sequence[tuple[int, int]]) -> int:
    return next((line for start, line in reversed(line_starts) if start <= offset), 0)
