"""A side thread that looks at the training thread ten times a second.

The hooks count what happens once a step. The sampler adds what they can't see: what the rank is doing now, whether its
stack still changes, and which exception it is handling. It writes that into the slot, and passes the worker's requests
for a rescue on to the rescue thread. It reads the program only through `snapshots`, so it never holds a frame.
"""

from __future__ import annotations

import contextlib
import threading
import time

from . import rescue_thread
from .failures import oom
from .measurements import NONE, Unfinished
from .peers import flight_recorder, groups
from .side_threads import SideThread
from .stacks import snapshots
from .stacks.activity import ASYNC_WAIT, AUTOGRAD_FILES, GRADIENT_SYNC, IN_STEP, MODULE_FILE, Activity, classify
from .stacks.frames import format_stack
from .state import ProbeState
from .steps import training_loop

PERIOD_SECONDS = 0.1
_STALLED_AFTER_SAMPLES = 3  # without progress; only then are the costlier details worth gathering
_FROZEN_AFTER_SAMPLES = 20
_RECORDER_EVERY_SAMPLES = 10
_POLLS_WITHIN_SECONDS = 1.5  # a program that asked this lately whether a collective has finished is waiting for it
_MOST_STACKS = 100_000
_MODULE_CALL = "_call_impl"
_GRADIENT_CALL = "grad"


def start(state: ProbeState) -> None:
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
        self.ooms_at_last_stack = 0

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
                    self.answer_inspection()
            except Exception as error:
                self.state.stand_aside(error)
            last = now

    @property
    def stalled(self) -> bool:
        return self.samples_since_progress >= _STALLED_AFTER_SAMPLES

    def sample(self, elapsed_ms: int) -> None:
        state = self.state
        slot = state.slot
        ooms = slot.oom_errors
        stack = self.read_stack()
        self.count_passes(stack)
        self.ooms_at_last_stack = ooms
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
            self.look_at_place(stack, activity)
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
            # A pass that is first seen just after an OOM may be the one that failed, so it is no sign of going on.
            if slot.oom_errors != self.ooms_at_last_stack and slot.oom_passes == slot.passes - 1:
                slot.oom_passes = slot.passes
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
        if not call and self.stalled and time.monotonic() - self.state.polled_in_vain_at < _POLLS_WITHIN_SECONDS:
            call = ASYNC_WAIT
        if activity in (Activity.OTHER, Activity.COLLECTIVE) and self.state.slot.in_step:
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
            slot.left_loop = False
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

    def look_at_place(self, stack: snapshots.Stack, activity: Activity) -> None:
        state = self.state
        if activity is Activity.STEP and training_loop.has_left_the_innermost(state.training_calls, stack.frames):
            state.slot.leave_step()  # it broke off after a forward pass
        if activity is not Activity.EXITING and not state.finalising:
            in_a_loop = activity in IN_STEP and state.slot.in_step
            state.slot.left_loop = not in_a_loop and training_loop.has_left(state.training_calls, stack.frames)
        if state.slot.frozen_on_cuda:
            # A thread that Python did not start, such as autograd's, gets a stand-in once it asks who it is.
            threads = [each for each in threading.enumerate() if type(each).__name__ != "_DummyThread"]
            ids = {each.ident: each.native_id for each in threads if each.native_id}
            state.slot.training_thread = ids.pop(state.thread, 0)
            state.slot.write("other_threads", " ".join(map(str, ids.values())))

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
        """The lock makes a program that destroys its group wait for these calls into torch."""
        state = self.state
        slot = state.slot
        with state.using_group:
            state.find_rank()
            if not (self.stalled and slot.world_size):
                return
            counts = groups.collectives_by_group()
        slot.collectives = sum(counts.values())
        slot.write("groups", " ".join(f"{name}={count}" for name, count in counts.items()))
        if not slot.frozen_on_cuda:
            slot.unfinished = Unfinished.UNKNOWN
        elif not self.samples_in_place % _RECORDER_EVERY_SAMPLES:
            with contextlib.suppress(Exception):  # its form is torch's private matter
                slot.unfinished = flight_recorder.unfinished()

        # A rank that has met its peers in a collective since its OOM has gone on to other work.
        if state.collectives_at_oom is None:
            state.collectives_at_oom = slot.collectives
        elif slot.collectives != state.collectives_at_oom and not slot.read("call") and not slot.read("handling"):
            slot.oom_passes = NONE

    def answer_inspection(self) -> None:
        slot = self.state.slot
        request = slot.inspections_requested
        if request != slot.inspections_answered:
            with contextlib.suppress(Exception):
                slot.write("latest_collectives", flight_recorder.latest_collectives() if slot.world_size else "")
            slot.inspections_answered = request

    def pass_on_rescue(self) -> None:
        request = self.state.slot.rescues_requested
        if request != self.rescues_begun:
            rescue_thread.pass_on(self.state, request)
            self.rescues_begun = request


def _any_thread_compiles() -> bool:
    """Whether any thread is in a compiler. On a GPU, a backward pass is compiled on autograd's own thread."""
    stacks = (snapshots.stack_of(thread).frames for thread in snapshots.thread_ids())
    return any(classify(stack)[0] is Activity.COMPILE for stack in stacks)
