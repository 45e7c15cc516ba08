"""Reads the end of a log, for a diagnosis. However long the log is, the cost is bounded."""

from __future__ import annotations

import os
from collections.abc import Container
from pathlib import Path

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.rules.diagnosis.log_text import LogDigest, clean_lines, examine
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.rules.diagnosis.slurm_log import ending_in

TAIL_BYTES = 128 * 1024


def read_log(path: Path, signatures: Signatures, *, mark: int = 0, most_bytes: int = TAIL_BYTES) -> LogDigest:
    """`mark` is the log's size at the last progress: what the program printed before, it survived."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            start = file.seek(max(0, size - most_bytes))
            tail = file.read(most_bytes)
    except OSError:
        return LogDigest()
    cut = max(0, mark - start) if mark <= size else 0
    return examine(clean_lines(tail[cut:]), signatures, earlier=clean_lines(tail[:cut]))


def logged_ending(log: Path, offset: int, among: Container[Cause] = tuple(Cause)) -> Diagnosis | None:
    """How SLURM ended a job. `offset` is where one allocation's part of the log begins: a requeued job appends."""
    try:
        with log.open("rb") as file:
            file.seek(max(offset, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return ending_in(clean_lines(file.read(TAIL_BYTES)), among)
    except OSError:
        return None
