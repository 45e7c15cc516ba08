"""Reads a small text file, whichever editor saved it."""

import codecs
from pathlib import Path

from clusterrun.errors import BadInput

MAX_BYTES = 256 * 1024
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark and with Unix line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: can't be read: {error.strerror}.\nCheck the path and its permissions.") from None
    if len(raw) > MAX_BYTES:
        raise BadInput(f"{path}: is larger than the limit of {MAX_BYTES // 1024} KiB.\nIs it the right file?")

    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        # Guessing a legacy encoding could turn a path into another one.
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: byte {raw[error.start]:#x} is not UTF-8.\nSave the file as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{path}: holds NUL bytes, so it is not UTF-8 text.\nSave the file as UTF-8.")
    # Ctrl-Z ends some files from DOS editors.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
