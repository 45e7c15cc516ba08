"""Messages that the user must not miss."""

from __future__ import annotations

import contextlib
import sys

from . import program


def tell(text: str) -> None:
    """Write `text` both to the rank's log and to the run's journal."""
    program.note(text)
    # The log may be on the disk that has just filled up.
    with contextlib.suppress(OSError):
        print(f"clusterrun: {text}", file=sys.stderr, flush=True)
