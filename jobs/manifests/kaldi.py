"""A Kaldi data folder: wav.scp and, where they exist, segments, text, utt2spk, utt2dur and reco2dur."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .lines import read_lines
from .locations import Locations
from .utterance import Place, Utterance, seconds, transcript

_IN_ARCHIVE = re.compile(r"\.ark:\d+$")


class _Segment(NamedTuple):
    recording: str
    start: float = 0.0
    end: float | None = None  # None is the recording's end
    channels: tuple[int] | None = None


class _KeyedFile:
    """One of the folder's files, in which each line is a key and a value. A missing file counts as empty.

    `rows` gives each key's index into `values`. A file with a `listing` shares that file's `rows`, so that a key is
    stored once. A key that the listing lacks is an error, unless `ignore_unlisted`.
    """

    def __init__(self, path: Path, listing: _KeyedFile | None = None, *, ignore_unlisted: bool = False) -> None:
        self.file = str(path)
        self.rows: dict[str, int] = listing.rows if listing else {}
        self.values: list[str | None] = [None] * len(self.rows)
        self._lines = array("q", [0]) * len(self.rows)
        for number, line in enumerate(read_lines(path) if path.exists() else (), 1):
            if line.isspace():
                continue
            key, *rest = line.split(None, 1)
            if key not in self.rows:
                if ignore_unlisted:
                    continue
                if listing:
                    raise Place(self.file, number).error(f"{key!r} is not in {listing.file}.")
                self.rows[key] = len(self.values)
                self.values.append(None)
                self._lines.append(0)
            row = self.rows[key]
            if self._lines[row]:
                raise Place(self.file, number).error(f"{key!r} is on line {self._lines[row]} too.")
            self.values[row] = "".join(rest).strip()
            self._lines[row] = number

    def place(self, row: int) -> Place:
        return Place(self.file, self._lines[row])

    def duration(self, row: int) -> float | None:
        return None if self.values[row] is None else seconds(self.values[row], "the duration", self.place(row))


def read_kaldi(folder: Path, locations: Locations) -> Iterator[Utterance]:
    is_segmented = (folder / "segments").exists()
    recordings = _KeyedFile(folder / "wav.scp")
    listing = _KeyedFile(folder / "segments") if is_segmented else recordings
    texts = _KeyedFile(folder / "text", listing)
    speakers = _KeyedFile(folder / "utt2spk", listing, ignore_unlisted=True)
    durations_name = "utt2dur" if not is_segmented and (folder / "utt2dur").exists() else "reco2dur"
    durations = _KeyedFile(folder / durations_name, recordings, ignore_unlisted=True)

    for name, row in listing.rows.items():
        place = listing.place(row)
        segment = _segment(listing.values[row] or "", place) if is_segmented else _Segment(recording=name)
        recording, start, end, channels = segment
        source = recordings.rows.get(recording)
        if source is None:
            raise place.error(f"the recording {recording!r} is not in {recordings.file}.")
        audio, is_command = _audio(recordings.values[source] or "", recordings.place(source), locations)
        until = durations.duration(source) if end is None else end
        if until is not None and until <= start:
            raise place.error(f"the segment starts at {start:g} s, but ends at {until:g} s.")
        yield Utterance(
            place,
            name,
            audio,
            transcript(texts.values[row]),
            speakers.values[row],
            start=start,
            duration=None if until is None else until - start,
            to_the_end=end is None,
            channels=channels,
            is_command=is_command,
        )


def _segment(rest: str, place: Place) -> _Segment:
    """A line of `segments`, after its key. An end of -1 is the recording's end."""
    fields = rest.split()
    if len(fields) not in (3, 4) or not all(channel.isdecimal() for channel in fields[3:]):
        raise place.error("a segment is UTTERANCE RECORDING START END, and perhaps a channel's number.")
    end = None if re.fullmatch(r"-1(\.0*)?", fields[2]) else seconds(fields[2], "the end", place)
    start = seconds(fields[1], "the start", place, may_be_zero=True)
    channels = (int(fields[3]),) if len(fields) == 4 else None
    return _Segment(fields[0], start, end, channels)


def _audio(entry: str, place: Place, locations: Locations) -> tuple[str, bool]:
    """The path or the command that an entry of wav.scp names, and whether it is a command."""
    if entry.endswith("|"):
        return locations.command(entry[:-1].strip(), place), True
    if _IN_ARCHIVE.search(entry):
        raise place.error(f"the audio is inside an archive, {entry}, but must be a sound file or a command.")
    return locations.file(entry, place), False
