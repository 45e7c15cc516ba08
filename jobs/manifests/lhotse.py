"""lhotse's cuts: those that are one stretch of one sound file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .locations import Locations
from .utterance import ManifestError, Place, Utterance, seconds, transcript

_READABLE_CUTS = ("MonoCut", "MultiCut", "Cut")  # Cut is MonoCut's old name
_OVERHANG_SECONDS = 0.05


def read_lhotse(cuts: Iterable[tuple[Place, Any]], locations: Locations) -> Iterator[Utterance]:
    for place, cut in cuts:
        try:
            yield _utterance(place, cut, locations)
        except ManifestError:
            raise
        except KeyError as error:
            raise place.error(f"the cut lacks the field {error}.") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise place.error(f"a field of the cut is of the wrong type: {error}.") from None


def _utterance(place: Place, cut: Any, locations: Locations) -> Utterance:
    _require_readable(place, cut)
    recording = cut["recording"]
    duration = seconds(cut["duration"], "the duration", place)
    source, channels = _source(place, recording, cut["channel"])
    is_command = source["type"] == "command"
    supervisions = sorted(cut.get("supervisions") or [], key=lambda supervision: float(supervision["start"]))
    speakers = {supervision.get("speaker") for supervision in supervisions}
    speaker = speakers.pop() if len(speakers) == 1 else None
    return Utterance(
        place,
        str(cut["id"]),
        locations.command(source["source"], place) if is_command else locations.file(source["source"], place),
        transcript(_joined_text(supervisions, duration)),
        None if speaker is None else str(speaker),
        start=seconds(cut["start"], "the start", place, may_be_zero=True),
        duration=duration,
        to_the_end=False,
        channels=channels,
        speed=_speed(place, recording),
        is_command=is_command,
    )


def _require_readable(place: Place, cut: Any) -> None:
    if not isinstance(cut, dict) or "type" not in cut:
        is_lhotse = isinstance(cut, dict) and ("sources" in cut or "recording_id" in cut)
        remedy = " Join recordings and supervisions with `lhotse cut simple`." if is_lhotse else ""
        raise place.error(f"this is not a lhotse cut, as it has no type.{remedy}")
    if cut["type"] not in _READABLE_CUTS:
        raise place.error(
            f"cut {cut['id']!r} is a {cut['type']}, and only a MonoCut or a MultiCut can be read. "
            "Write its audio out with CutSet.save_audios."
        )
    if not cut.get("recording"):
        raise place.error(f"cut {cut['id']!r} has no recording. Audio is needed; stored features are not read.")


def _source(place: Place, recording: dict[str, Any], channel: Any) -> tuple[dict[str, Any], tuple[int, ...]]:
    """The source that has the cut's channels, and their places in it."""
    wanted = channel if isinstance(channel, list) else [channel]
    for source in recording["sources"]:
        if wanted and set(wanted) <= set(source["channels"]):
            if source["type"] not in ("file", "command"):
                raise place.error(f"the audio source is of type {source['type']!r}, but must be a file or a command.")
            return source, tuple(map(source["channels"].index, wanted))
    raise place.error(f"no one source of the recording has the cut's channel(s), {channel!r}.")


def _speed(place: Place, recording: dict[str, Any]) -> float:
    speed = 1.0
    for transform in recording.get("transforms") or []:
        if transform["name"] == "Speed":
            speed *= seconds(transform["kwargs"]["factor"], "the speed factor", place)
        elif transform["name"] != "Resample":  # all audio is resampled to the job's rate anyway
            raise place.error(
                f"the recording has the transform {transform['name']}, and only Speed and Resample can be applied. "
                "Write its audio out with CutSet.save_audios."
            )
    return speed


def _joined_text(supervisions: list[dict[str, Any]], duration: float) -> str | None:
    """The supervisions' texts, joined. None if one has no text, or reaches beyond the cut."""
    for supervision in supervisions:
        start = float(supervision["start"])
        overhang = max(-start, start + float(supervision["duration"]) - duration)
        if supervision.get("text") is None or overhang > _OVERHANG_SECONDS:
            return None
    return " ".join(supervision["text"] for supervision in supervisions) if supervisions else None
