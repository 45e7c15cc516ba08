"""A side thread that looks at the training thread ten times a second.

The hooks count what happens once a step. The sampler adds what they can't see: what the rank is doing now, whether its
stack still changes, and which exception it is handling. It writes that into the slot, and passes the worker's requests
for a rescue on to the rescue thread. It reads the program only through `snapshots`, so it never holds a frame.
"""

from __future__ import annotations

import contextlib
import threading
import time

from . import oom, rescue_thread, snapshots
from .activity import AUTOGRAD_FILES, GRADIENT_SYNC, IN_STEP, MODULE_FILE, Activity, classify, format_stack
from .side_threads import SideThread
from .state import ProbeState, default_group

PERIOD_SECONDS = 0.1
_STALLED_AFTER_SAMPLES = 3  # without progress; only then are the costlier details worth gathering
_FROZEN_AFTER_SAMPLES = 20
_MOST_STACKS = 100_000
_MODULE_CALL = "_call_impl"
_GRADIENT_CALL = "grad"


def start(state: ProbeState) -> None:
    state.check_allocations = oom.HostAllocations(state).check
    reason = snapshots.why_unreadable()
    if reason:
        state.note(f"The probe reads no stacks, because {reason}. A hang may take until pause_timeout to be noticed.")
    SideThread(_Sampler(state).run)


class _Sampler:
    def __init__(self, state: ProbeState) -> None:
        self.state = state
        self.progress = -1
        self.samples_since_progress = 0
        self.stacks_since_progress: set[int] = set()
        self.place = (0, 0)  # the last stack's hash, and its instruction
        self.samples_in_place = 0
        self.rescues_begun = 0

    def run(self, thread: SideThread) -> None:
        last = time.monotonic()
        while not self.state.stands_aside:
            thread.rest(time.sleep, PERIOD_SECONDS)
            now = time.monotonic()
            try:
                # Memory is short at just the moments that matter most.
                with contextlib.suppress(MemoryError):
                    self.sample(round(1000 * (now - last)))
                with contextlib.suppress(MemoryError):
                    self.pass_on_rescue()
            except Exception as error:
                self.state.stand_aside(error)
            last = now

    @property
    def stalled(self) -> bool:
        return self.samples_since_progress >= _STALLED_AFTER_SAMPLES

    def sample(self, elapsed_ms: int) -> None:
        state = self.state
        slot = state.slot
        stack = self.read_stack()
        self.count_passes(stack)
        state.check_allocations()
        activity, call = self.activity_of(stack)
        if state.stands_aside:
            return
        slot.write("activity", activity.value)
        slot.write("call", call)
        self.add_time(activity, call, elapsed_ms)
        self.track_movement(stack)
        self.look_at_handled_error()
        if self.stalled:
            slot.write("stack", format_stack(stack.frames))
        self.look_at_process_group()
        slot.samples += 1

    def read_stack(self) -> snapshots.Stack:
        """The training thread's stack, or the main thread's once that thread has ended."""
        marked = frozenset({_MODULE_CALL} if self.state.slot.backwards_begun else {_MODULE_CALL, _GRADIENT_CALL})
        stack = snapshots.stack_of(self.state.thread, marked)
        return stack if stack.frames else snapshots.stack_of(threading.main_thread().ident, marked)

    def count_passes(self, stack: snapshots.Stack) -> None:
        slot = self.state.slot
        if any(function == _MODULE_CALL and file.endswith(MODULE_FILE) for file, function in stack.new_calls):
            slot.forwards += 1
        for file, function in stack.new_calls:
            # A program that trains with autograd.grad alone has no other sign of a step.
            if function == _GRADIENT_CALL and file.endswith(AUTOGRAD_FILES):
                slot.backwards += 1

    def activity_of(self, stack: snapshots.Stack) -> tuple[Activity, str]:
        activity, call = classify(stack.frames)
        if call == GRADIENT_SYNC and self.stalled and _any_thread_compiles():
            return Activity.COMPILE, ""
        if activity is Activity.OTHER and self.state.finalising:
            return Activity.EXITING, call
        if activity is Activity.OTHER and self.state.slot.inside_step:
            return Activity.STEP, call
        return activity, call

    def add_time(self, activity: Activity, call: str, elapsed_ms: int) -> None:
        """Put the time since the last sample down to what the rank is doing now. Start-up is left out."""
        slot = self.state.slot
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

    def track_movement(self, stack: snapshots.Stack) -> None:
        """Tell a rank that reaches new code from one that goes round a loop, or stays at one instruction."""
        slot = self.state.slot
        if slot.progress != self.progress:
            self.progress = slot.progress
            self.samples_since_progress = 0
            self.stacks_since_progress.clear()
            slot.write("stack", "")
        self.samples_since_progress += 1

        key = hash(tuple(stack.frames))
        if key not in self.stacks_since_progress and len(self.stacks_since_progress) < _MOST_STACKS:
            self.stacks_since_progress.add(key)
            slot.new_stacks += 1

        place = (key, stack.instruction)
        if stack.frames and place == self.place and self.samples_since_progress > 1:
            self.samples_in_place += 1
        else:
            self.samples_in_place = 0
        self.place = place
        slot.frozen_on_cuda = self.samples_in_place >= _FROZEN_AFTER_SAMPLES and oom.cuda_in_use()

    def look_at_handled_error(self) -> None:
        state = self.state
        error = snapshots.error_handled_by(state.thread)
        if error is None or not issubclass(error.kind, Exception):
            state.slot.write("handling", "")
            return
        description = oom.description(error.kind, error.message)
        state.slot.write("handling", description)
        # A program may go on training inside its `except` block: that is one error, not one for each step.
        if oom.means_oom(error.kind, error.message) and not snapshots.mark_as_seen(error, state.thread):
            state.saw_oom(description)

    def look_at_process_group(self) -> None:
        """The sampler's only calls into torch. The lock makes a program that destroys its group wait for them."""
        with self.state.using_group:
            self.state.find_rank()
            if self.stalled:
                # This count includes DDP's own collectives, which never pass through Python. Some backends keep none.
                with contextlib.suppress(RuntimeError, AttributeError):
                    self.state.slot.collectives = default_group()._get_sequence_number_for_group()

    def pass_on_rescue(self) -> None:
        request = self.state.slot.rescues_requested
        if request != self.rescues_begun:
            rescue_thread.pass_on(self.state, request)
            self.rescues_begun = request


def _any_thread_compiles() -> bool:
    """Whether any thread is in a compiler. On a GPU, a backward pass is compiled on autograd's own thread."""
    stacks = (snapshots.stack_of(thread).frames for thread in snapshots.thread_ids())
    return any(classify(stack)[0] is Activity.COMPILE for stack in stacks)
