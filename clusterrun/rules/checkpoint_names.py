"""What the names of checkpoints say: their order, their number, and whether they are still being written."""

from __future__ import annotations

import re
from collections.abc import Iterable

_EPOCH = r"(?:epoch|ep)"
_STEP = r"(?:steps?|iter(?:ation)?s?|updates?|batch)"
_COUNTER = rf"(?:{_EPOCH}|{_STEP}|checkpoint|ckpt)"
_MEASURE = r"(?:loss|acc(?:uracy)?|[wcp]er|bleu|ppl|f1|auc|score|error|lr|top\d|m?iou)"
_NUMBER = r"[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?"
# The first alternative is kept. The others are figures that count nothing.
_FIGURES = re.compile(
    rf"((?<![a-z]){_COUNTER}[=_-]?[0-9]+(?:\.[0-9]+)?)"
    rf"|(?<![a-z]){_MEASURE}[=_-]?-?[0-9]+\.[0-9]+(?:e[+-]?[0-9]+)?"
    rf"|(?<![a-z]){_MEASURE}=?{_NUMBER}"
    rf"|(?:(?<=[a-z_@])[0-9]+)?=-?(?:{_NUMBER}|nan|inf)"
    r"|[0-9]+\.[0-9]+(?:e[+-]?[0-9]+)?"
    r"|-v[0-9]+\Z",  # Lightning's mark on a second file of the same name
    re.IGNORECASE,
)
_EXTENSION = re.compile(r"\.(?:[A-Za-z]+[0-9]?)\Z")
_TEMPORARY = re.compile(
    r"(?i)(?<![a-z])(?:tmp|temp(?![_=-]?[0-9]*\.[0-9]|=)|partial|incomplete)(?![a-z])|\.(?:part|lock|swp)\Z|~\Z"
)


def number_of(path: str) -> int:
    """The last number in the name that is no metric; failing that, in the folders above it."""
    numbers = re.findall(r"[0-9]+", _without_figures(path))
    return int(numbers[-1]) if numbers else 0


def oldest_first(paths: Iterable[str]) -> list[str]:
    """By the numbers in them. In one folder, a step or an epoch that is called so outweighs the rest of the name."""
    ordered = sorted(paths, key=lambda path: (_natural(_without_figures(path)), _natural(path)))
    for label in (_STEP, _EPOCH):
        pattern = re.compile(rf"(?i)(?<![a-z]){label}[=_-]?([0-9]+)")
        keys = {}
        for path in ordered:
            folder, _, name = path.rpartition("/")
            if found := pattern.search(name):
                keys[path] = (_natural(_without_figures(folder)), int(found[1]))
        # Those with the label change places among themselves.
        labelled = iter(sorted(keys, key=keys.__getitem__))
        ordered = [next(labelled) if path in keys else path for path in ordered]
    return ordered


def is_temporary(path: str, pattern: str) -> bool:
    """Whether a wildcard has matched a name that programs write under until they are done."""
    pattern_parts = pattern.split("/")
    wildcard_parts = [part for part in pattern_parts if re.search(r"[*?\[]", part)]
    asked_for = {word for part in wildcard_parts for word in _TEMPORARY.findall(part)}
    matched = [part for part in path.split("/") if part not in pattern_parts]
    return any(word not in asked_for for part in matched for word in _TEMPORARY.findall(part))


def _without_figures(path: str) -> str:
    parts = _EXTENSION.sub("", path).split("/")
    return "/".join(_without_figures_in(part) for part in parts)


def _without_figures_in(name: str) -> str:
    rest = _FIGURES.sub(lambda found: found[1] or "", name)
    # In model.3.500 or run=7 there is nothing else to count by.
    is_metric = re.search(rf"(?i)(?<![a-z]){_MEASURE}(?![a-z])", name)
    return rest if is_metric or re.search(r"[0-9]", rest) else name


def _natural(name: str) -> list[int | str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", name))]
