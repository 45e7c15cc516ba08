"""Tells which kind a manifest is, and reads several as one corpus."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .common_voice import is_common_voice, read_common_voice
from .corpus import Corpus
from .json_rows import json_lines, json_members
from .kaldi import read_kaldi
from .lhotse import read_lhotse
from .lines import read_lines
from .locations import Locations
from .speechbrain import AUDIO_FIELDS, read_speechbrain, read_speechbrain_table
from .tables import Table
from .utterance import ManifestError, Utterance

Name = str | os.PathLike[str]
# A whole object whose first value is no object: a line of JSONL, and not SpeechBrain's JSON on one line.
_ONE_FLAT_OBJECT = re.compile(r'\{\s*"[^"]*"\s*:\s*[^\s{].*\}\s*')


def read_manifests(
    manifests: Name | Iterable[Name], *, audio_root: Name | None = None, allow_commands: bool = False
) -> Corpus:
    """The utterances of all the manifests, as one corpus. No audio is read.

    `manifests` are paths or glob patterns: a list, or one string with commas between them.
    """
    root = Path(audio_root).expanduser().absolute() if audio_root else None
    if root and not root.is_dir():
        raise ManifestError(f"The audio root, {root}, is not a folder.")
    return Corpus(itertools.chain.from_iterable(_read(path, root, allow_commands) for path in _paths(manifests)))


def _paths(manifests: Name | Iterable[Name]) -> list[Path]:
    if isinstance(manifests, str) and not os.path.exists(manifests):  # noqa: PTH110 (Path raises on a long name)
        manifests = [name.strip() for name in manifests.split(",")]
    names = [manifests] if isinstance(manifests, str | os.PathLike) else manifests
    paths = []
    for name in filter(None, names):
        path = Path(name).expanduser()
        # Sorted, because an index must mean the same utterance on every rank and in every attempt.
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
        if not matches:
            raise ManifestError(f"There is no manifest {path.absolute()}.")
        paths += [match.absolute() for match in matches]
    if not paths:
        raise ManifestError("No manifest was named.")
    return paths


def _read(path: Path, audio_root: Path | None, allow_commands: bool) -> Iterator[Utterance]:
    path = path.parent if path.name == "wav.scp" else path
    utterances = _by_kind(path, Locations(path if path.is_dir() else path.parent, audio_root, allow_commands))
    first = next(utterances, None)
    if first is None:
        raise ManifestError(f"{path} lists no utterance.")
    return itertools.chain([first], utterances)


def _by_kind(path: Path, locations: Locations) -> Iterator[Utterance]:
    """Reads a manifest with the reader that its first line and its name call for."""
    if path.is_dir():
        if not (path / "wav.scp").exists():
            raise ManifestError(f"{path} has no wav.scp, so it is no Kaldi data folder. Name a manifest in it.")
        return read_kaldi(path, locations)
    opening = next((line.lstrip() for line in read_lines(path) if not line.isspace()), "")
    if not opening:
        return iter(())
    if opening.startswith("["):
        return read_lhotse(((place, cut) for place, _, cut in json_members(path)), locations)
    if ".jsonl" in path.name.lower() or _ONE_FLAT_OBJECT.fullmatch(opening):
        return read_lhotse(json_lines(path), locations)
    if opening.startswith("{") or ".json" in path.name.lower():
        return read_speechbrain(json_members(path), locations)
    table = Table(path, AUDIO_FIELDS)
    return read_common_voice(table, locations) if is_common_voice(table) else read_speechbrain_table(table, locations)
