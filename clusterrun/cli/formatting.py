"""Numbers as people read them. Pure."""

from __future__ import annotations

from clusterrun.probe.durations import format_duration


def count(number: int, noun: str) -> str:
    """As in "1 node" and "2 nodes"."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def short(value: float) -> str:
    """Three digits, without an exponent where that can be helped."""
    return f"{value:.0f}" if 1000 <= abs(value) + 0.5 < 1e9 else f"{value:.3g}"


def size(number_of_bytes: float) -> str:
    if not number_of_bytes:
        return "-"
    mebibytes = number_of_bytes / 2**20
    return f"{mebibytes:.0f}M" if mebibytes < 1000 else f"{short(mebibytes / 1024)}G"


def step_time(milliseconds: float) -> str:
    return f"{short(milliseconds)} ms" if milliseconds < 1000 else f"{short(milliseconds / 1000)} s"


def rate(steps_per_second: float | None) -> str:
    if not steps_per_second:
        return "-"
    return f"{short(steps_per_second)}/s" if steps_per_second >= 0.1 else f"{short(3600 * steps_per_second)}/h"


def rough(seconds: float) -> str:
    """A duration, rounded the more the longer it is. For an age or an estimate, more digits would mislead."""
    seconds = max(0, seconds)
    for below_seconds, unit_seconds in ((90, 1), (5400, 60), (172800, 600)):
        if seconds < below_seconds:
            return format_duration(unit_seconds * round(seconds / unit_seconds))
    return format_duration(3600 * round(seconds / 3600))


def metrics(values: dict[str, float | str]) -> list[str]:
    return [f"{name} {value if isinstance(value, str) else format(value, '.4g')}" for name, value in values.items()]
