"""What every kind of manifest is read into."""

from __future__ import annotations

import math
import re
from typing import NamedTuple


class ManifestError(ValueError):
    """A mistake in a manifest, or in the audio that it names."""


class Place(NamedTuple):
    """Where an utterance stands in its manifest, for messages."""

    file: str
    line: int

    @property
    def label(self) -> str:
        return f"line {self.line}"

    def error(self, cause: str) -> ManifestError:
        return ManifestError(f"{self.file}, {self.label}: {cause}")


class EntryPlace(Place):
    """A place in a JSON object or array. The parser tells no lines, so `line` counts the entries, from 1."""

    __slots__ = ()

    @property
    def label(self) -> str:
        return f"entry {self.line}"


class Utterance(NamedTuple):
    place: Place
    id: str
    audio: str  # a path, or a shell command that writes a sound file to standard output
    text: str | None = None
    speaker: str | None = None
    start: float = 0.0  # seconds
    duration: float | None = None  # seconds; None where only the audio can tell
    to_the_end: bool = True  # `duration` describes the audio, and does not cut it
    frames: tuple[int, int] | None = None  # start and stop, where a manifest counts them in samples
    channels: tuple[int, ...] | None = None  # to be averaged; None is all
    speed: float = 1.0  # `start` and `duration` are those of the audio at this speed
    is_command: bool = False


def transcript(text: str | None) -> str | None:
    """The text with single spaces, whatever kinds of white space and padding the manifest has."""
    return None if text is None else " ".join(text.replace("\0", " ").split())


def seconds(value: object, name: str, place: Place, *, may_be_zero: bool = False) -> float:
    """A field's value as a finite number above zero. `name` is what an error calls the field."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        # A spreadsheet's decimal comma, unless it might just as well separate thousands.
        is_decimal = isinstance(value, str) and re.fullmatch(r"0,\d+|\d+,(?!\d{3}$)\d+", value)
        number = float(str(value).replace(",", ".")) if is_decimal else math.nan
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        least = "0 or more" if may_be_zero else "more than 0"
        raise place.error(f"{name} is {value!r}, but must be a number, {least}, written like 2.5.")
    return number
