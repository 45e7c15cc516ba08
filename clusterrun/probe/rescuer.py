"""The thread on which a hung program saves. It is not the sampler's, which must go on while the save lasts."""

from __future__ import annotations

import _thread
import queue
import signal

from .agent import Agent


def stand_by(agent: Agent) -> None:
    """Return once the thread runs: by the time of a hang there may be no memory for one."""
    # The worker may have injected an older probe, which lacks the field and starts a thread of its own.
    if getattr(agent, "rescue_requests", False) is None:
        requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        running: queue.SimpleQueue[None] = queue.SimpleQueue()
        _thread.start_new_thread(_serve, (agent, requests, running))
        running.get()
        agent.rescue_requests = requests


def ask(agent: Agent, request: int) -> None:
    if agent.rescue_requests is None:
        _answer(agent, request)
    else:
        agent.rescue_requests.put(request)


def _serve(agent: Agent, requests: queue.SimpleQueue[int], running: queue.SimpleQueue[None]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals are the program's
    running.put(None)
    while True:
        _answer(agent, requests.get())


def _answer(agent: Agent, request: int) -> None:
    slot, save = agent.slot, agent.rescue
    try:
        if save is None:
            slot.write("rescue_failure", "its training loop has ended")
        else:
            save()
    except Exception as error:
        slot.write("rescue_failure", str(error) or type(error).__name__)
    slot.rescues_answered = request
