"""SpeechBrain's CSV and JSON. Each recipe names the fields as it likes, so the usual names are tried in turn."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .locations import Locations
from .tables import Table
from .utterance import Place, Utterance, seconds, transcript

AUDIO_FIELDS = ("wav", "audio_path", "file_path", "path", "audio", "clean_wav")
_TEXT_FIELDS = ("wrd", "words", "text", "transcript", "transcription", "sentence")
_SPEAKER_FIELDS = ("spk_id", "speaker")
_DURATION_FIELDS = ("duration", "length")


def read_speechbrain_table(table: Table, locations: Locations) -> Iterator[Utterance]:
    if "id" not in table.columns:
        raise table.header.error("there is neither an ID column (SpeechBrain) nor path and sentence (Common Voice).")
    return read_speechbrain(((place, row["id"], row) for place, row in table.rows()), locations)


def read_speechbrain(entries: Iterable[tuple[Place, str, Any]], locations: Locations) -> Iterator[Utterance]:
    first_lines: dict[str, int] = {}
    for place, name, fields in entries:
        if not name:
            raise place.error("the ID is empty.")
        if name in first_lines:
            first = place._replace(line=first_lines[name])
            raise place.error(f"the ID {name!r} is on {first.label} too.")
        first_lines[name] = place.line
        if not isinstance(fields, dict):
            raise place.error(f"{name!r} is {fields!r:.60}, but must be an object with the field wav.")
        yield _utterance(place, name, fields, locations)


def _utterance(place: Place, name: str, fields: dict[str, Any], locations: Locations) -> Utterance:
    audio = _first(fields, AUDIO_FIELDS)
    span = fields  # whichever mapping holds `start` and `stop`
    if audio is None:
        raise place.error(f"{name!r} has no audio: none of {', '.join(AUDIO_FIELDS)}.")
    if isinstance(audio, dict):
        span = audio
        audio = span.get("file")
    elif options := fields.get("wav_opts"):  # the older CSV: "start:0 stop:16000"
        parts = (option.partition(":") for option in str(options).split())
        span = {key: value for key, _, value in parts}
    frames = _frames(span, place)
    duration = _first(fields, _DURATION_FIELDS)
    text = _first(fields, _TEXT_FIELDS)
    speaker = _first(fields, _SPEAKER_FIELDS)
    if isinstance(text, list | dict):
        raise place.error(f"the transcript is {text!r:.60}, but must be text.")
    return Utterance(
        place,
        name,
        locations.file(audio, place),
        None if text is None else transcript(str(text)),
        None if speaker in (None, "") else str(speaker),
        # Beside start and stop, some recipes give the duration of the whole file.
        duration=None if frames or duration in (None, "") else seconds(duration, "the duration", place),
        frames=frames,
    )


def _frames(span: dict[str, Any], place: Place) -> tuple[int, int] | None:
    """The utterance's start and stop, in samples. None for the whole file."""
    start = str(span.get("start", ""))
    stop = str(span.get("stop", ""))
    if start in ("", "0") and stop in ("", "0"):
        return None
    start = start or "0"
    if not (start.isdecimal() and stop.isdecimal() and int(start) < int(stop)):
        raise place.error(f"start is {start!r} and stop is {stop!r}, but they must count samples, with stop the later.")
    return int(start), int(stop)


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None
