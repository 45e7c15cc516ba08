"""The geometry of the report's charts, in percent of the plot. Pure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Point = tuple[float, float]
Tick = tuple[float, str]

_MOST_POINTS = 500  # on each chart
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[str]  # SVG point lists, one for each attempt
    y_ticks: list[Tick]  # from the top
    last: str


def chart(
    title: str, lines: Sequence[Sequence[Point]], span: float, label: Callable[[float], str], *, from_zero: bool
) -> Chart | None:
    """None where there is nothing to draw. `span` is the largest x."""
    values = [y for line in lines for _, y in line]
    if not values or span <= 0:
        return None
    ticks = round_ticks(0 if from_zero else min(values), max(values))
    low = ticks[0]
    high = ticks[-1]

    def placed(line: Sequence[Point]) -> str:
        points = thinned(line, span / _MOST_POINTS)
        # Twice the first, so that a single point is drawn too.
        return " ".join(f"{100 * x / span:.2f},{100 * (high - y) / (high - low):.2f}" for x, y in [points[0], *points])

    y_ticks = [(100 * (high - tick) / (high - low), label(tick)) for tick in ticks]
    return Chart(title, [placed(line) for line in lines if line], y_ticks, label(values[-1]))


def round_ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose both."""
    low = max(low, -1e300)
    high = min(high, 1e300)
    if high - low <= max(abs(high) * 1e-9, 1e-300):
        room = abs(high) / 10 if abs(high) > 1e-290 else 1
        low = low - room * bool(low)
        high = high + room
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(step for step in (n * magnitude for n in (1, 2, 5, 10)) if (high - low) / step <= 4.001)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def time_ticks(span: float) -> list[float]:
    step = next((step for step in _TIME_STEPS if span / step <= 6), 86400 * math.ceil(span / 6 / 86400))
    return [n * step for n in range(int(span / step) + 1)]


def thinned(line: Sequence[Point], width: float) -> list[Point]:
    """The lowest and highest point in each stretch of `width`, so that no spike is lost."""
    stretches: dict[int, list[Point]] = {}
    for point in line:
        stretches.setdefault(int(point[0] / (2 * width)), []).append(point)
    extremes = ({pick(points, key=lambda p: p[1]) for pick in (min, max)} for points in stretches.values())
    return sorted({line[0], line[-1]}.union(*extremes))
