"""A side thread that looks at the training thread's stack ten times a second, and answers the worker."""

from __future__ import annotations

import _thread
import contextlib
import gc
import signal
import sys
import threading
import time
import traceback
from types import FrameType

from . import oom, rescuer
from .activity import AUTOGRAD_FILES, GRADIENT_SYNC, IN_STEP, MODULE_FILE, Activity, Frame, classify
from .agent import Agent, default_group

PERIOD_SECONDS = 0.1
_STILL_AFTER = 3  # samples without progress, before the costlier details are worth gathering
_FROZEN_AFTER = 20
_MOST_STACKS = 100_000
_MOST_FRAMES = 60


def start(agent: Agent) -> None:
    agent.check_allocations = oom.HostAllocations(agent).check
    # Not threading.Thread: programs that list or join their threads must not find ours.
    _thread.start_new_thread(_Sampler(agent).run, ())


class _Sampler:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.progress = -1
        self.still = 0
        self.stacks: set[int] = set()
        self.place = (0, 0)
        self.frozen = 0
        self.rescues_begun = 0

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals are the program's
        last = time.monotonic()
        while self.agent.slot.read("activity") != Activity.UNSEEN.value:
            time.sleep(PERIOD_SECONDS)
            now = time.monotonic()
            try:
                # Memory is short at just the moments that matter most.
                with contextlib.suppress(MemoryError):
                    self.sample(round(1000 * (now - last)))
                    self.pass_on_rescue()
            except Exception as error:
                self.agent.stand_aside(error)
            last = now

    def sample(self, elapsed_ms: int) -> None:
        agent, slot = self.agent, self.agent.slot
        frames = _current_frames()
        frame = frames.get(agent.thread) or frames.get(threading.main_thread().ident)
        del frames  # a frame that we hold keeps its tensors alive
        instruction = frame.f_lasti if frame else 0
        stack = self.walk(frame)
        del frame
        agent.check_allocations()
        activity, call = classify(stack)
        if call == GRADIENT_SYNC and self.still >= _STILL_AFTER and _any_thread_compiles():
            activity, call = Activity.COMPILE, ""
        if agent.finalising and activity is Activity.OTHER:
            activity = Activity.EXITING
        elif activity is Activity.OTHER and slot.inside_step:
            activity = Activity.STEP
        if slot.read("activity") == Activity.UNSEEN.value:
            return
        slot.write("activity", activity.value)
        slot.write("call", call)
        self.tally(activity, call, elapsed_ms)
        agent.find_rank()

        if slot.progress != self.progress:
            self.progress, self.still = slot.progress, 0
            self.stacks.clear()
            slot.write("stack", "")
        self.still += 1
        key = hash(tuple(stack))
        if key not in self.stacks and len(self.stacks) < _MOST_STACKS:
            self.stacks.add(key)
            slot.new_stacks += 1
        self.frozen = self.frozen + 1 if (key, instruction) == self.place and self.still > 1 else 0
        self.place = key, instruction
        slot.frozen_on_cuda = self.frozen >= _FROZEN_AFTER and oom.cuda_in_use()
        self.look_at_handled_exception()
        if self.still >= _STILL_AFTER:
            slot.write("stack", format_stack(stack))
            self.count_collectives()
        slot.samples += 1

    def walk(self, frame: FrameType | None) -> list[Frame]:
        stack = []
        new_forward = False
        while frame is not None:
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            stack.append((file, frame.f_lineno or 0, function))
            if function == "_call_impl" and file.endswith(MODULE_FILE):
                new_forward |= _met_for_the_first_time(frame)
            elif function == "grad" and file.endswith(AUTOGRAD_FILES) and not self.agent.slot.backwards_begun:
                # A program that trains with autograd.grad alone has no other sign of a step.
                self.agent.slot.backwards += _met_for_the_first_time(frame)
            frame = frame.f_back
        self.agent.slot.forwards += new_forward
        return stack

    def tally(self, activity: Activity, call: str, elapsed_ms: int) -> None:
        slot = self.agent.slot
        if not slot.progress:
            return
        if call or activity is Activity.BACKWARD:
            slot.sync_ms += elapsed_ms
        elif activity in IN_STEP:
            slot.compute_ms += elapsed_ms
        elif activity is Activity.DATA:
            slot.data_ms += elapsed_ms
        else:
            slot.other_ms += elapsed_ms

    def look_at_handled_exception(self) -> None:
        slot = self.agent.slot
        error = oom.handled_exception(self.agent.thread)
        slot.write("handling", oom.describe(error) if isinstance(error, Exception) else "")
        if error is not None and oom.is_oom(error):
            # A program may go on training inside its `except` block: that is one error, not one a step.
            if not getattr(error, "_clusterrun_seen", False):
                self.agent.saw_oom(oom.describe(error))
            error._clusterrun_seen = True  # type: ignore[attr-defined]

    def count_collectives(self) -> None:
        # This count includes DDP's own collectives, which never pass through Python. Some backends keep none.
        with contextlib.suppress(RuntimeError, AttributeError):
            self.agent.slot.collectives = default_group()._get_sequence_number_for_group()

    def pass_on_rescue(self) -> None:
        request = self.agent.slot.rescues_requested
        if request != self.rescues_begun:
            rescuer.ask(self.agent, request)
            self.rescues_begun = request


def format_stack(stack: list[Frame]) -> str:
    return "\n".join(f"{file}:{line} in {function}" for file, line, function in stack[:_MOST_FRAMES])


def _any_thread_compiles() -> bool:
    """On a GPU the backward pass, and so its compilation, runs on autograd's thread while the program's waits."""
    frames = _current_frames()
    del frames[threading.get_ident()]  # or this frame would hold itself, and with it the others' tensors
    stacks = (
        [(f.f_code.co_filename, 0, f.f_code.co_name) for f, _ in traceback.walk_stack(top)] for top in frames.values()
    )
    return any(classify(stack)[0] is Activity.COMPILE for stack in stacks)


def _met_for_the_first_time(frame: FrameType) -> bool:
    """Frames reuse addresses, and keeping one would keep its tensors. So mark it, in a flag that only tracers read."""
    fresh, frame.f_trace_lines = frame.f_trace_lines, False
    return fresh


def _current_frames() -> dict[int | None, FrameType]:
    # In Python 3.11, a collection that starts inside this call can deadlock the interpreter.
    pause = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return sys._current_frames()  # type: ignore[return-value]
    finally:
        if pause:
            gc.enable()
