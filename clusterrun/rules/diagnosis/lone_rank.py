"""Advice for a program of one process that failed while it set up DDP.

Under `launch: ranks` even a lone process gets RANK=0, as under torchrun. Some programs, nanoGPT among them, take that
as the order to set up a process group, which they never do when started by hand.
"""

from __future__ import annotations

import re

from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.rules.diagnosis.evidence import Evidence
from clusterrun.rules.diagnosis.signatures import Sign

_ADVICE = (
    "clusterrun sets RANK=0 even for one process, and some programs take that as the order to set up DDP. "
    "If this one runs without DDP when you start it by hand, set `launch: self`, which leaves RANK unset."
)
# A frame, or the call's line where a long traceback has lost that frame.
_IN_THE_SETUP = re.compile(r", in init_process_group$|^ {4}.*\binit_process_group\(", re.MULTILINE)
# Ranks that the program starts by `mp.spawn` set up their group with or without RANK.
_IN_A_SPAWNED_RANK = re.compile(r"ProcessRaisedException|multiprocessing/(spawn|process)\.py")


def advice_for_a_lone_rank(diagnosis: Diagnosis, evidence: Evidence) -> str:
    """The diagnosis's advice with that of `launch: self` before it. Empty where RANK=0 can't be the reason."""
    if not evidence.is_one_rank_of_ours or diagnosis.cause not in (Cause.ERROR, Cause.NETWORK):
        return ""
    if not _IN_THE_SETUP.search(diagnosis.traceback) or _IN_A_SPAWNED_RANK.search(diagnosis.traceback):
        return ""
    if len(evidence.ranks) != 1:
        return ""  # the command has made ranks of its own
    (rank,) = evidence.ranks
    a_launcher_set_the_rank = any(incident.meaning is Sign.RELAYED for incident in evidence.log(rank).incidents)
    if rank.steps or a_launcher_set_the_rank:
        return ""
    return f"{_ADVICE} Otherwise: {diagnosis.advice or diagnosis.cause.traits.advice}"
