"""A manifest's lines, whether or not it is gzipped."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import webencodings

from .utterance import ManifestError, Place

_GZIP_MAGIC = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file in UTF-8, or in UTF-16 with a byte order mark. All but the last end in a line feed."""
    number = 0
    try:
        with path.open("rb") as file:
            binary = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            _, encoding = webencodings.decode(binary.peek(3), "utf-8")
            # Decoding runs ahead of the lines, so a strict decoder could not say which one is bad.
            with io.TextIOWrapper(binary, encoding.codec_info.name, "surrogateescape") as text:
                for number, line in enumerate(text, 1):
                    if "\0" in line:
                        raise Place(str(path), number).error("there is a NUL byte. Save the file as UTF-8 text.")
                    if not line.isascii() and _UNDECODED.search(line):
                        raise Place(str(path), number).error("this is not UTF-8 text. Save the file as UTF-8.")
                    if without_mark := line.removeprefix("\ufeff"):
                        yield without_mark
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise Place(str(path), number + 1).error(f"the file is damaged or cut short: {error}.") from None
    except OSError as error:
        raise ManifestError(f"{path} can't be read: {error.strerror}.") from None
