"""How far a rank has got in each of its process groups, and whether it waits for a collective that it has begun."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from typing import Any, Callable

from ..state import ProbeState, default_group

_GROUP_WAIT_SECONDS = 2
NAME_CHARACTERS = 10  # a group's name is a small number, or a long hash


def collectives_by_group() -> dict[str, int]:
    """These counts include DDP's own collectives, which never pass through Python. Some backends keep none."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    counts = {}
    for group, name in list(getattr(world, "pg_names", {}).items()):
        with contextlib.suppress(RuntimeError, AttributeError):
            counts[name[:NAME_CHARACTERS]] = group._get_sequence_number_for_group()
    return counts


def install(state: ProbeState) -> list[Callable[..., Any]]:
    """Returns the hooks."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    _keep_groups_from_the_sampler(state, c10d)
    return _show_waits(state, c10d.Work) if hasattr(c10d, "Work") else []


def _keep_groups_from_the_sampler(state: ProbeState, c10d: Any) -> None:
    """Make `destroy_process_group` wait until the sampler has let go of the group, so it never runs the destructor."""
    original = getattr(c10d, "_update_default_pg", None)
    if original is None:
        return

    @functools.wraps(original)
    def update_default_group(*args: Any, **kwargs: Any) -> Any:
        old_group = default_group()
        result = original(*args, **kwargs)
        if old_group is not None and state.using_group.acquire(timeout=_GROUP_WAIT_SECONDS):
            state.using_group.release()
        return result

    c10d._update_default_pg = update_default_group


def _show_waits(state: ProbeState, work_class: Any) -> list[Callable[..., Any]]:
    """The handle of an `async_op` is written in C++, so a stack would not show a rank that waits for one."""
    original_wait = work_class.wait
    original_is_completed = work_class.is_completed

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original_wait(self, *args, **kwargs)  # `activity.classify` knows this frame

    def is_completed(self: Any) -> Any:
        completed = original_is_completed(self)
        state.polled_in_vain_at = 0.0 if completed else time.monotonic()
        return completed

    work_class.wait = wait
    work_class.is_completed = is_completed
    return [wait, is_completed]
