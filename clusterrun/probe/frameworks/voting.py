"""How the ranks agree on what to do after a step. Each hears of a stop at its own moment, and has its own clock."""

from __future__ import annotations

import enum
import time

from .ranks import Ranks

_SECONDS_BETWEEN_VOTES = 0.5
_MOST_STEPS_BETWEEN_VOTES = 64


class AfterStep(enum.IntEnum):
    """In order of urgency. All ranks do the most urgent that any of them asks for."""

    NOTHING = 0
    SAVE = 1
    SAVE_AND_STOP = 2
    STAND_ASIDE = 3


class Votes:
    """A vote makes the ranks wait for one another, which quick steps would feel. So each vote also sets the next."""

    def __init__(self, ranks: Ranks, *, after_every_step: bool) -> None:
        self._ranks = ranks
        self._after_every_step = after_every_step or ranks.size == 1
        self._steps_apart = 1
        self._steps_since = 0
        self._held_at = time.monotonic()

    def after_step(self, own: AfterStep) -> AfterStep:
        """All ranks must call this after each step."""
        self._steps_since += 1
        if self._steps_since < self._steps_apart:
            return AfterStep.NOTHING
        agreed, fewest_negated = self._ranks.highest(own, -self._proposed_steps_apart())
        self._steps_apart = -fewest_negated
        self._steps_since = 0
        self._held_at = time.monotonic()
        return AfterStep(agreed)

    def _proposed_steps_apart(self) -> int:
        if self._after_every_step:
            return 1
        step_seconds = max(1e-6, time.monotonic() - self._held_at) / self._steps_since
        return max(1, min(_MOST_STEPS_BETWEEN_VOTES, int(_SECONDS_BETWEEN_VOTES / step_seconds)))
