"""The one thread that stands by to save a checkpoint when the training thread can't.

It saves when the worker asks during a hang, and when an exception leaves a training loop. It starts as soon as a rescue
is offered, because a thread that is started after memory has run out may die before it runs a line. It is not the
sampler's thread, which must go on sampling while a save lasts.
"""

from __future__ import annotations

import queue
from typing import Callable

from .side_threads import SideThread
from .state import ProbeState, RescueRequest


def start(state: ProbeState) -> None:
    """Start the thread, unless it runs already."""
    # The worker may have injected an older probe, which lacks the field.
    if getattr(state, "rescue_requests", None) is None:
        requests: queue.SimpleQueue[RescueRequest] = queue.SimpleQueue()
        SideThread(lambda thread: _serve(thread, state, requests))
        state.rescue_requests = requests


def pass_on(state: ProbeState, number: int) -> None:
    """Hand over the worker's request with this number. The answer goes into the slot."""
    if state.rescue_requests is None:
        _answer_worker(state, number)  # no rescue was ever offered, so this takes no time
    else:
        state.rescue_requests.put(number)


def rescue_and_wait(state: ProbeState, timeout_seconds: float) -> str | None:
    """Run the offered rescue, and return why it failed, or None. Dead storage holds the caller up only so long."""
    if state.rescue_requests is None:  # in a forked child, whose parent does the saving
        return None
    answer: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    state.rescue_requests.put(answer.put)
    try:
        return answer.get(timeout=timeout_seconds)
    except queue.Empty:
        return f"it took more than {timeout_seconds:g} s"


def _serve(thread: SideThread, state: ProbeState, requests: queue.SimpleQueue[RescueRequest]) -> None:
    while True:
        request = thread.rest(requests.get)
        if isinstance(request, int):
            _answer_worker(state, request)
        else:
            request(_failure_of(state.rescue))


def _answer_worker(state: ProbeState, number: int) -> None:
    failure = _failure_of(state.rescue)
    if failure:
        state.slot.write("rescue_failure", failure)
    state.slot.rescues_answered = number


def _failure_of(save: Callable[[], None] | None) -> str | None:
    if save is None:
        return "its training loop has ended"
    try:
        save()
    except Exception as error:
        return str(error) or type(error).__name__
    return None
