"""The thread on which a hung program saves. It is not the sampler's, which must go on while the save lasts."""

from __future__ import annotations

import queue

from .side_threads import SideThread
from .state import ProbeState


def stand_by(state: ProbeState) -> None:
    """Return once the thread runs: by the time of a hang there may be no memory for one."""
    # The worker may have injected an older probe, which lacks the field and starts a thread of its own.
    if getattr(state, "rescue_requests", False) is None:
        requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        SideThread(lambda thread: _serve(thread, state, requests))
        state.rescue_requests = requests


def ask(state: ProbeState, request: int) -> None:
    if state.rescue_requests is None:
        _answer(state, request)
    else:
        state.rescue_requests.put(request)


def _serve(thread: SideThread, state: ProbeState, requests: queue.SimpleQueue[int]) -> None:
    while True:
        _answer(state, thread.rest(requests.get))


def _answer(state: ProbeState, request: int) -> None:
    slot, save = state.slot, state.rescue
    try:
        if save is None:
            slot.write("rescue_failure", "its training loop has ended")
        else:
            save()
    except Exception as error:
        slot.write("rescue_failure", str(error) or type(error).__name__)
    slot.rescues_answered = request
