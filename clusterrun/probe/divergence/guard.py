"""Keeps weights that are no longer finite out of the program's checkpoints.

Before the program saves, and before it destroys a finite checkpoint, the guard has `watch.py` read all the weights.

A save can't wait for the supervisor, which may be gone, and an exception could be caught. So under `on_nan: stop` the
process exits in place of the save. Everything here runs on the program's own threads, or inside a save.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import io
import os
import sys
import threading
import time
from typing import Any, Callable, Iterator

from ..imports import after_import
from ..state import ProbeState
from .finite_values import count_non_finite, has_nan, mostly_nan, readable, tensors_in
from .kept_checkpoints import KeptCheckpoints
from .watch import Observe, WeightWatch

ON_NAN_VARIABLE = "CLUSTERRUN_ON_NAN"
REFUSED_STATUS = 1

_OTHER_SAVES_SECONDS = 60


def install(state: ProbeState, torch: Any, observe: Observe, compiling: Callable[[], bool]) -> list[Callable[..., Any]]:
    """Give `state` its guard. Returns the hooks."""
    guard = state.weight_guard = WeightGuard(state, torch, observe)
    watch = guard.watch
    initialise = torch.optim.Optimizer.__init__

    @functools.wraps(initialise)
    def initialise_and_note(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        if not compiling():
            observe(watch.optimizer_made, optimizer)

    torch.optim.Optimizer.__init__ = initialise_and_note
    after_import("safetensors.torch", lambda: _show_contents_of_safetensors(guard))
    atexit.register(observe, watch.at_exit)
    os.register_at_fork(after_in_child=guard.forget)
    return [initialise_and_note]


def _show_contents_of_safetensors(guard: WeightGuard) -> None:
    """The function beneath this one, which `restarts/checkpoint_files.py` wraps, gets only bytes."""
    module: Any = sys.modules["safetensors.torch"]
    original = getattr(module, "save_file", None)
    if original is None:
        return

    @functools.wraps(original)
    def save_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        with guard.saving(filename, tensors, holds_weights=True):
            return original(tensors, filename, *args, **kwargs)

    module.save_file = save_file


class WeightGuard:
    def __init__(self, state: ProbeState, torch: Any, observe: Observe) -> None:
        self.checkpoints = KeptCheckpoints(lambda: observe(self._judge_weights, "removal"))
        stops = os.environ.get(ON_NAN_VARIABLE) == "stop"
        self.watch = WeightWatch(state, torch, observe, self.checkpoints, stops=stops)
        self._state = state
        self._observe = observe
        self._writers: set[int] = set()  # the threads that are in a save which was let through
        self._saved_to_memory = False

    def before_step(self, optimizer: Any) -> None:
        self.watch.before_step(optimizer)
        if self._saved_to_memory:
            self._saved_to_memory = False
            self._name_the_file()

    def _name_the_file(self) -> None:
        """A checkpoint that was saved to memory, as Lightning's are, has been written to its file by the next step."""
        path = self.checkpoints.newest()
        if path and not self.checkpoints.was_loaded(path):
            self._state.slot.write("last_checkpoint", f"{os.stat(path).st_ino} {path}")

    def forget(self) -> None:
        self.watch.forget()
        self._writers = set()

    @contextlib.contextmanager
    def saving(self, target: Any, contents: Any, *, holds_weights: bool) -> Iterator[None]:
        """Around the writing of `contents`, which are None if unknown. A refused save never begins."""
        thread = threading.get_ident()
        if thread in self._writers:
            yield
            return
        # In a folder, only the index of a distributed checkpoint is left to write: `before_save` has judged the rest.
        if not (contents is None and isinstance(target, (str, os.PathLike)) and os.path.isdir(target)):
            self._observe(self._judge_save, contents, holds_weights)
        self._writers.add(thread)
        try:
            yield
        finally:
            self._writers.discard(thread)
        if holds_weights:
            self._observe(self._keep, target)

    def _keep(self, file: Any) -> None:
        if self.watch.certain or not self._state.is_open:
            return
        if isinstance(file, io.BytesIO):
            self.checkpoints.expect_copy(file.tell())
            self._saved_to_memory = bool(self._state.slot.progress)
        else:
            self.checkpoints.add(os.fsdecode(file if isinstance(file, (str, bytes, os.PathLike)) else file.name))

    def before_save(self) -> None:
        """Before a save of the present weights, where its contents can't be seen."""
        self._observe(self._judge_weights, "save")

    def refuse_save(self) -> None:
        """Before a save that the caller knows to hold non-finite weights."""
        if threading.get_ident() == self._state.thread:
            self._observe(self.watch.check_all)
        self._refuse("save")

    def _judge_weights(self, occasion: str) -> None:
        if not self.watch.is_on() or threading.get_ident() in self._writers:
            return
        if _is_a_thread_of_the_program():
            self.watch.check_all()
            if self.watch.spoiled():
                self._refuse(occasion)
            self.watch.weigh_suspicion()

    def _judge_save(self, contents: Any, holds_weights: bool) -> None:
        if contents is None:
            self._judge_weights("save")
        elif self.watch.is_on():
            if self._would_write_spoiled_weights(contents, holds_weights):
                self._refuse("save")
            elif holds_weights:
                self.watch.drop_rolled_back()

    def _would_write_spoiled_weights(self, contents: Any, holds_weights: bool) -> bool:
        """A program may save other things while its weights are not finite: the bad batch, or its best weights."""
        found = [(key, tensor, readable(tensor)) for key, tensor in tensors_in(contents)]
        saved = [(key, tuple(tensor.shape), values) for key, tensor, values in found if values is not None]
        non_finite = [(key, shape, values) for key, shape, values in saved if count_non_finite(values)]
        is_opaque = holds_weights and not found  # such as NumPy arrays
        if not non_finite and not is_opaque:
            return False
        sees_weights = threading.get_ident() == self._state.thread and any(each.groups for each in self.watch.in_use)
        if sees_weights:
            self.watch.check_all()
        spoiled_shapes = {shape for each in self.watch.in_use if each.spoiled for shape in each.spoiled.shapes}
        if spoiled_shapes:
            is_state = holds_weights and (is_opaque or any(has_nan(values) for _, _, values in non_finite))
            return is_state or any(shape in spoiled_shapes for _, shape, _ in non_finite)
        if not holds_weights or (sees_weights and self._state.slot.world_size <= 1):
            return False
        # Only the contents can tell: they have other ranks' shards, this is another thread, or there is no optimizer.
        finite_shapes = {shape for each in self.watch.in_use for shape in each.finite_shapes}
        if any(_names_a_weight(key) and shape in finite_shapes and has_nan(each) for key, shape, each in non_finite):
            return True
        return mostly_nan([values for key, _, values in saved if _names_a_weight(key)])

    def _refuse(self, occasion: str) -> None:
        if not self.watch.certain:
            self._observe(self.watch.publish, occasion)
        if not self.watch.stops:
            return
        give_up = time.monotonic() + _OTHER_SAVES_SECONDS
        while self._writers - {threading.get_ident()} and time.monotonic() < give_up:
            time.sleep(0.01)  # another thread is writing finite weights
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        with contextlib.suppress(Exception):
            print(
                "clusterrun: The weights are no longer finite. Stopping before the save.", file=sys.stderr, flush=True
            )
        os._exit(REFUSED_STATUS)


def _is_a_thread_of_the_program() -> bool:
    """False on a side thread, which `threading` does not list, or lists as a dummy."""
    own = [thread for thread in threading.enumerate() if thread.ident == threading.get_ident()]
    return any(type(thread).__name__ != "_DummyThread" for thread in own)


def _names_a_weight(key: str) -> bool:
    return key.endswith(("weight", "bias"))
