"""Common Voice's train.tsv and its kin."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from .locations import Locations
from .tables import Table
from .utterance import Utterance, seconds, transcript


def is_common_voice(table: Table) -> bool:
    return "path" in table.columns and "sentence" in table.columns and "id" not in table.columns


def read_common_voice(table: Table, locations: Locations) -> Iterator[Utterance]:
    durations = _clip_durations(Path(table.header.file).with_name("clip_durations.tsv"))
    for place, row in table.rows(bare_quotes=True):
        name = row["path"]
        # The first releases leave the extension out.
        audio = locations.file(f"{name}.mp3" if name and "." not in name else name, place, usual_subfolder="clips")
        text = transcript(row["sentence"])
        speaker = row.get("client_id") or None
        yield Utterance(place, name, audio, text, speaker, duration=durations.get(name))


def _clip_durations(path: Path) -> dict[str, float]:
    """Each clip's seconds, from a file that newer releases have. It saves opening every clip."""
    if not path.exists():
        return {}
    table = Table(path, ["duration[ms]"])
    clip_column = table.columns[0]
    durations = {}
    for place, row in table.rows():
        if milliseconds := seconds(row["duration[ms]"], "duration[ms]", place, may_be_zero=True):
            durations[row[clip_column]] = milliseconds / 1000
    return durations
