"""What a program can tell the watchdog. Outside a run, every call here is harmless."""

from __future__ import annotations

import contextlib
import json
import math
import os
from typing import Any, Callable, Iterator, Mapping

from . import rescue_thread
from .agent import shared_agent
from .durations import parse_duration
from .slot import NONE, channel_of

# Not 0, so that `python train.py && python score.py` does not go on to score half a model.
PLANNED_STOP_STATUS = 75

_agent = shared_agent()
_agent.open()


def beat(step: int | None = None) -> None:
    """Say that a training step has ended. `step` is its number over the whole run, if the program knows it."""
    if not _agent.is_open:
        _agent.open()
    slot = _agent.slot
    slot.beats += 1
    if step is not None:
        if slot.position == NONE:
            slot.first_position_plus_one = int(step) + 1
        slot.position = int(step)


@contextlib.contextmanager
def phase(name: str, timeout: str | float | None = None) -> Iterator[None]:
    """Mark work between steps. It may last `timeout` ("2h", or seconds); without one, it counts as a pause."""
    milliseconds = 0 if timeout is None else math.ceil(1000 * parse_duration(str(timeout)))
    _agent.open()
    slot = _agent.slot
    outer_name = slot.read("phase")
    outer_milliseconds = slot.phase_timeout_ms
    _set_phase(str(name) or "phase", milliseconds or outer_milliseconds)
    try:
        yield
    finally:
        _set_phase(outer_name, outer_milliseconds)


def _set_phase(name: str, milliseconds: int) -> None:
    slot = _agent.slot
    # Only a phase with its own deadline restarts the clock: a loop of plain phases is still no progress.
    if milliseconds or slot.phase_timeout_ms:
        slot.phase_changes += 1
    slot.phase_timeout_ms = milliseconds
    slot.write("phase", name)


# The rest is for Loop and the framework integrations.


def supervised() -> bool:
    """Whether the program is part of a run."""
    return channel_of(os.environ) is not None


def cooperate(*, accumulates: bool) -> None:
    """Promise to save and exit with PLANNED_STOP_STATUS once `stop_requested()`.

    `accumulates` says that the program takes CLUSTERRUN_ACCUMULATION as well as CLUSTERRUN_BATCH_SIZE.
    """
    _agent.open()
    _agent.slot.cooperates = 1
    _agent.slot.accumulates = accumulates


def stop_cooperating() -> None:
    """Take that promise back. From here on, the program's own handler for SIGTERM gets time to save."""
    _agent.slot.cooperates = 0


def stop_requested() -> bool:
    """Whether the supervisor asks for a stop. Ranks learn it at different moments, so they must agree before acting."""
    slot = _agent.slot
    if slot.stop_requested:
        slot.stop_seen = 1  # from here on, exit status 0 does not prove that training is complete
    return bool(slot.stop_seen)


def own_sigterms() -> int:
    """How many the program has sent to itself. The probe of an older release does not count them."""
    return getattr(_agent, "own_sigterms", 0)


def last_sigterm_was_own() -> bool:
    """For a handler: whether the signal that it is called for came from the program itself."""
    return getattr(_agent, "last_sigterm_was_own", False)


def exits_on_unhandled_sigterm() -> None:
    """Say that a SIGTERM ends the program though no Python handler has run, as in a rank that waits in a collective."""
    if hasattr(_agent, "saw_sigterm"):  # the probe of an older release does not count them
        _agent.saw_sigterm()


def inside_step(inside: bool) -> None:
    """Put the code that follows under the step's deadline, also where it is in no call to torch."""
    _agent.slot.inside_step = inside


def resumed(step: int) -> None:
    """Say from which step this attempt goes on: 0 for a fresh start."""
    _agent.slot.resumed_position = _agent.slot.position = step


def expect_steps(total: int | None) -> None:
    """Say at which step training will end, so that the views can tell the time left."""
    _agent.slot.total_position = NONE if total is None else total


@contextlib.contextmanager
def saving(step: int | None) -> Iterator[None]:
    """Wrap the writing of a checkpoint, on any thread. The supervisor lets it finish before it ends the attempt.

    `step` is None where it is not yet known whether training could go on from this checkpoint.
    """
    slot = _agent.slot
    slot.saving += 1
    try:
        yield
        if step is not None:
            saved(step)
    finally:
        slot.saving -= 1


def saved(step: int) -> None:
    """Say that a checkpoint holds this step."""
    _agent.slot.saved_position = step


def before_save() -> None:
    """Call this ahead of a save in several files. Under `on_nan: stop` it exits if the weights have diverged."""
    if _weight_guard():
        _weight_guard().before_save()


def saves_diverged_weights() -> None:
    """Say that the coming save would hold non-finite weights. Under `on_nan: stop` this exits."""
    if _weight_guard():
        _weight_guard().refuse_save()


def offer_samples(samples_of: Callable[[int], list[int]]) -> None:
    """Offer a function that gives this rank's samples in a recent step, for the report of a divergence."""
    if _weight_guard():
        _weight_guard().watch.samples_of = samples_of


def _weight_guard() -> Any:
    """None outside a run, and in the probe of an older release."""
    return getattr(_agent, "weight_guard", None)


def offer_rescue(save: Callable[[], None] | None) -> None:
    """Offer a function that a side thread calls to save during a hang, or withdraw it with None.

    It writes inside `saving`, or raises to say why it can't.
    """
    if save is not None:
        rescue_thread.start(_agent)
    _agent.rescue = save


def rescue_now(timeout_seconds: float) -> str | None:
    """Run the offered rescue on its side thread, and wait for it. Returns why it failed, or None."""
    return rescue_thread.rescue_and_wait(_agent, timeout_seconds)


def rescuable(step: int | None) -> None:
    """Say which step a rescue on this rank would save; None while no rescue is safe."""
    _agent.slot.rescuable_position = NONE if step is None else step


def report_attachment(text: str) -> None:
    """Tell the supervisor of a framework's integration. The probe of an older release has no place for that."""
    if hasattr(_agent.slot, "attachment"):
        _agent.slot.write("attachment", text)


def backward_passes() -> int:
    """How many this process has finished, as far as the probe has seen."""
    return int(_agent.slot.backwards)


def note(text: str) -> None:
    """Put a sentence in the run's journal, once an attempt."""
    _agent.note(text)


def log(metrics: Mapping[str, float]) -> None:
    """Show the latest values of a few figures, such as the loss, in the run's views."""
    _agent.metrics.update(metrics)
    finite = {name: value if math.isfinite(value) else str(value) for name, value in _agent.metrics.items()}
    _agent.slot.write("metrics", json.dumps(dict(list(finite.items())[:12])))
