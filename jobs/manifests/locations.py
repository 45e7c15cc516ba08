"""Where the audio that a manifest names is to be found."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from .utterance import Place

_DATA_ROOT = re.compile(r"(\$?\{data_root\}|\$data_root)/*")
_URL = re.compile(r"\w+://")


class Locations:
    """Turns the audio names of one manifest into paths.

    A relative path starts from wherever the manifest's recipe ran, which is not recorded. So the first one is looked
    for around the manifest, and the folder where it is found serves for all.
    """

    def __init__(self, folder: Path, audio_root: Path | None, allow_commands: bool) -> None:
        self._folder = folder
        self._audio_root = audio_root
        self._allow_commands = allow_commands
        self._root: str | None = None

    def file(self, name: object, place: Place, usual_subfolder: str = "") -> str:
        if not isinstance(name, str) or not name:
            raise place.error(f"the audio is {name!r}, but must be a path.")
        if name.startswith("/"):
            return name
        if _URL.match(name):
            raise place.error(f"the audio is a URL, {name}. Download it, and give its path.")
        if name.startswith("~/"):
            return str(Path(name).expanduser())
        if placeholder := _DATA_ROOT.match(name):
            name = name[placeholder.end() :]
        if self._root is None:
            self._root = str(self._find_root(name, usual_subfolder))
        return f"{self._root}/{name}"

    def command(self, command: str, place: Place) -> str:
        if not self._allow_commands:
            raise place.error(
                f"the audio comes from a command, `{command}`, which was not run. "
                "If you trust this manifest, pass vars.allow_commands=yes."
            )
        return f"cd {shlex.quote(str(self._audio_root))} || exit; {command}" if self._audio_root else command

    def _find_root(self, name: str, usual_subfolder: str) -> Path:
        folders = [self._audio_root] if self._audio_root else [self._folder, *self._folder.parents, Path.cwd()]
        candidates = [folders[0] / usual_subfolder, *folders]
        return next((root for root in candidates if (root / name).exists()), candidates[0])
