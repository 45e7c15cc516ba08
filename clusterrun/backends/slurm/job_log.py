"""What SLURM wrote in a job's log when it ended the job. The job's state does not tell these apart."""

from __future__ import annotations

import os
import re
from pathlib import Path

from clusterrun.records.attempt import Cause, Diagnosis
from clusterrun.rules.diagnosis.log_text import clean_lines
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.runs.journal.status import RunStatus
from clusterrun.runs.layout import RunDir
from clusterrun.runs.logs import TAIL_BYTES

OWN_LINE = "clusterrun: "
_FROM_SLURM = re.compile(r"slurmstepd|^srun: |\] error: ")
# SLURM cancels a job that passes its memory. Any other cancellation is a person's, and beats whatever follows it.
_SUMMARIES = {
    Cause.HOST_MEMORY: "the job passed its memory limit",
    Cause.CANCELLED: "the job was cancelled",
    Cause.TIME_LIMIT: "the allocation reached its time limit",
    Cause.PREEMPTED: "the job was preempted",
    Cause.NODE_FAILURE: "a node failed",
    Cause.REQUEUED: "someone requeued the job",
}


def ending(cause: Cause, *evidence: str, confirmed: bool = True) -> Diagnosis:
    return Diagnosis(cause, _SUMMARIES[cause], confirmed=confirmed, evidence=evidence)


def logged_ending(log: Path, offset: int) -> Diagnosis | None:
    """`offset` is where this allocation's part of the log begins: a requeued job appends to the same file."""
    try:
        with log.open("rb") as file:
            file.seek(max(offset, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            lines = clean_lines(file.read(TAIL_BYTES))
    except OSError:
        return None
    signatures = Signatures()
    said = {signatures.meaning(s): s for s in lines if _FROM_SLURM.search(s) and not s.startswith(OWN_LINE)}
    return next((ending(cause, said[cause]) for cause in _SUMMARIES if cause in said), None)


def last_ending(status: RunStatus) -> Diagnosis | None:
    """How SLURM ended the last allocation that a supervisor ran in."""
    if not status.allocation or status.local:
        return None
    return logged_ending(RunDir(status.run_dir).job_log(status.allocation["job_id"]), status.allocation["log_offset"])
