"""How a call to a scheduler fails."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

Answer = TypeVar("Answer")

_PAUSE_SECONDS = 0.3  # short, as SLURM may be counting the seconds from SIGTERM to SIGKILL


class SchedulerError(Exception):
    """A call failed. The message is in the scheduler's own words."""


class Refused(SchedulerError):
    """The scheduler said no. So does some passing trouble, which is why only a second refusal is believed."""


class Unreachable(SchedulerError):
    """No answer: what was asked may or may not have happened."""


class NotInstalled(Refused):
    """There is no such command on this machine."""


def with_second_try(call: Callable[[], Answer]) -> Answer:
    """For a call that does no harm when it is made twice. One failure decides nothing."""
    try:
        return call()
    except SchedulerError:
        time.sleep(_PAUSE_SECONDS)
        return call()
