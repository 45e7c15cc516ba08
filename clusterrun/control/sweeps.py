"""`--sweep`: the combinations that it stands for. Pure."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from clusterrun.errors import BadInput

MOST_RUNS = 100
_SEPARATOR = re.compile(r"(?<!\\),(?![^\[]*\])")  # not `\,`, and not inside [a, list]


def parse_axes(options: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals or not re.fullmatch(r"[\w.-]+", key):
            raise BadInput("A --sweep is not KEY=VALUE,VALUE.\nWrite one like --sweep vars.lr=1e-3,3e-4.")
        if key in axes:
            raise BadInput(f"--sweep names {key} twice.\nGive all its values at once, with commas between them.")
        axes[key] = [value.strip().replace("\\,", ",") for value in _SEPARATOR.split(text)]
    return axes


def combinations(axes: Mapping[str, Sequence[object]]) -> list[tuple[str, ...]]:
    """The overrides of each run. The last key varies fastest."""
    if not axes:
        raise BadInput("The sweep has no keys.\nGive one, such as vars.lr, with its values.")
    for key, values in axes.items():
        if key.split(".")[0] == "notify":
            raise BadInput("notify can't be swept, as every view would show its values.\nList the notifiers instead.")
        if isinstance(values, str) or not values or "" in values:
            raise BadInput(f"The sweep of {key} lacks a value.\nList them like --sweep vars.lr=1e-3,3e-4.")
    count = math.prod(map(len, axes.values()))
    if count > MOST_RUNS:
        raise BadInput(f"The sweep has {count} combinations, and the cap is {MOST_RUNS}.\nSplit it, or drop values.")
    return list(itertools.product(*([f"{key}={value}" for value in values] for key, values in axes.items())))
