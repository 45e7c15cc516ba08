"""What the probe knows about its process. The hooks, the sampler and the rescue thread all read and write this."""

from __future__ import annotations

import _thread
import contextlib
import queue
import sys
import threading
from typing import Any, Callable, Optional, Union

from . import slot as slots
from .stacks.activity import Activity

# The number of a request from the worker, or a function that takes the reason for a failure.
RescueRequest = Union[int, Callable[[Optional[str]], None]]


class ProbeState:
    """The clusterrun that the program imports may be of another release and uses this too, so its names stay."""

    def __init__(self) -> None:
        self.last_samples: Callable[[], str] = str  # of `steps/loaders.py`, once torch has loaded
        self.weight_guard: Any = None  # of `divergence/guard.py`, once torch has loaded
        self._reset()

    def _reset(self) -> None:
        self.slot = slots.blank()
        self.is_open = False
        self.thread = threading.main_thread().ident  # the one that trains
        self.in_backward = False
        self.in_loader = False
        self.loads_of_weights = 0  # at the start, on rank 0
        self.in_optimizer = False
        self.training_calls: list[Any] = []  # on the way to the last backward pass
        self.polled_in_vain_at = 0.0  # when the program last found a collective unfinished, by the monotonic clock
        self.collectives_at_oom: int | None = None  # as the sampler first found them after the last one
        self._last_oom_at = (-1, -1)
        self.finalising = False
        self.sent_sigterm_to_self = False  # and its handler has yet to run
        self.own_sigterms = 0  # all that it has sent to a handler in this process
        self.last_sigterm_was_own = False
        self.rescue: Callable[[], None] | None = None
        self.rescue_requests: queue.SimpleQueue[RescueRequest] | None = None
        self.metrics: dict[str, float] = {}
        self.using_group = _thread.allocate_lock()  # held while the sampler has a reference to the process group

    def open(self) -> None:
        """Become visible to the worker."""
        raise NotImplementedError

    @property
    def stands_aside(self) -> bool:
        return self.slot.read("activity") == Activity.UNSEEN.value

    def stand_aside(self, error: BaseException) -> None:
        """Give up watching, and leave the program running: an unseen program is never killed for lack of steps."""
        message = f"The probe failed ({type(error).__name__}: {error}), so hangs in this process go unnoticed."
        self.note(message)
        self.slot.write("activity", Activity.UNSEEN.value)
        with contextlib.suppress(Exception):
            print(f"clusterrun: {message}", file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        """Put a sentence in the run's journal, unless it is there already."""
        notes = self.slot.read("notes")
        line = " ".join(text.split())
        if line not in notes:
            self.slot.write("notes", f"{notes}{line}\n")

    def find_rank(self) -> None:
        """Take the rank and the world size from the default process group, once there is one."""
        slot = self.slot
        group = None if slot.world_size else default_group()
        if group is not None:
            with contextlib.suppress(RuntimeError, AttributeError):
                slot.rank = group.rank()
                slot.world_size = group.size()

    def saw_sigterm(self) -> None:
        """Record the step at which a SIGTERM came, unless the program sent it to itself."""
        self.last_sigterm_was_own = self.sent_sigterm_to_self
        if self.sent_sigterm_to_self:
            self.sent_sigterm_to_self = False
        else:
            self.slot.steps_at_sigterm = self.slot.steps
            self.slot.sigterms += 1

    def saw_oom(self, description: str, *, is_new: bool = False, without_gradients: bool = False) -> None:
        """Record an out-of-memory error.

        Several sources may report the same one. Unless the source knows that it `is_new`, it is taken for the last one
        as long as the program has not moved on.
        """
        slot = self.slot
        if slot.oom_progress != slot.progress:
            slot.oom_progress = slot.progress
            slot.ooms += 1
        place = (slot.progress, slot.batches)
        if is_new or place != self._last_oom_at:
            self._last_oom_at = place
            slot.oom_errors += 1
            # A step does much without gradients too: in the optimizer, or in a frozen model that gets its batch.
            in_a_step = slot.in_step or self.in_backward or self.in_optimizer
            has_a_training_batch = slot.batches and not slot.last_batch_aside
            follows_other_data = slot.last_batch_aside and slot.backwards
            slot.oom_outside_training = without_gradients and not (in_a_step or has_a_training_batch)
            slot.write("oom_batch", slot.read("batch_aside") if follows_other_data else "")
            slot.write("oom_samples", "" if self.in_loader else self.last_samples())
        self.collectives_at_oom = None
        slot.oom_passes = slot.passes
        slot.write("oom", description)


def default_group() -> Any:
    """Torch's default process group, or None. This imports nothing."""
    members = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "GroupMember", None)
    return getattr(members, "WORLD", None)
