"""What SLURM wrote in a job's log when it ended the job. The job's state does not tell these endings apart."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.rules.diagnosis.signatures import Signatures

OWN_LINE = "clusterrun: "  # how the supervisor's lines in that log begin
_FROM_SLURM = re.compile(r"slurmstepd|^srun: |\] error: ")
# The first that the log has wins. SLURM also says "cancelled" of a job that passed its memory. Any other cancellation
# is a person's, and beats whatever follows it.
_SUMMARIES = {
    Cause.HOST_MEMORY: "the job passed its memory limit",
    Cause.CANCELLED: "the job was cancelled",
    Cause.TIME_LIMIT: "the allocation reached its time limit",
    Cause.PREEMPTED: "the job was preempted",
    Cause.NODE_FAILURE: "a node failed",
    Cause.REQUEUED: "someone requeued the job",
}


def job_ending(cause: Cause, *evidence: str, confirmed: bool = True) -> Diagnosis:
    """The diagnosis for one of the ways in which SLURM ends a job."""
    # SLURM also requeues a job by itself, and only its line in the log shows that a person did.
    is_unexplained = cause is Cause.REQUEUED and not confirmed
    summary = "the job was requeued, and why was not seen" if is_unexplained else _SUMMARIES[cause]
    return Diagnosis(cause, summary, confirmed=confirmed, evidence=evidence)


def ending_in(lines: Iterable[str], among: Container[Cause] = tuple(Cause)) -> Diagnosis | None:
    signatures = Signatures()
    slurms_lines = (line for line in lines if _FROM_SLURM.search(line) and not line.startswith(OWN_LINE))
    said = {signatures.meaning(line): line for line in slurms_lines}
    return next((job_ending(cause, said[cause]) for cause in _SUMMARIES if cause in said and cause in among), None)
