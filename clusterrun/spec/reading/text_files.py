"""Reads a small text file, whichever editor saved it."""

from pathlib import Path

import webencodings

from clusterrun.errors import BadInput

MAX_BYTES = 256 * 1024


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte order mark. The mark goes, and lines end as on Unix."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: can't be read: {error.strerror}.\nCheck the path and its permissions.") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(f"{path}: is larger than the limit of {MAX_BYTES // 1024} KiB.\nIs it the right file?")

    try:
        text: str = webencodings.decode(raw, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        # Guessing a legacy encoding could turn a path into another one.
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise BadInput(f"{path}:{line}: byte {byte:#x} is not UTF-8.\nSave the file as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{path}: holds NUL bytes, so it is not UTF-8 text.\nSave the file as UTF-8.")
    # Ctrl-Z ends some files from DOS editors.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
