"""Three ways in which a program can run on without training as the job says."""

from __future__ import annotations

from collections.abc import Sequence

from clusterrun.probe.measurements import NONE
from clusterrun.records.attempt import Diagnosis
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.words import Wording
from clusterrun.rules.diagnosis.blame import blame, quote

_A_FEW_BATCHES = 5
_TOLERATED_SHARE = 0.01


def split_world(ranks: Sequence[Heartbeat], job_ranks: int) -> Diagnosis | None:
    """Ranks that train in process groups too small to hold them all, and so train separate models."""
    training = [rank for rank in ranks if rank.world_size and rank.backwards_begun]
    world = max((rank.world_size for rank in training), default=0)
    if world >= min(len(training), job_ranks):
        return None
    return Diagnosis(
        Cause.RANK_MISMATCH,
        f"the program's world size is {world}, and the job has {job_ranks} ranks",
        stop_reason=f"its ranks train apart, in worlds of {world}, though the job has {job_ranks} ranks",
        advice="Let the launcher take the nodes from the environment: drop --standalone, --nnodes, --node-rank and "
        "--master-port from it. To train several models, submit a sweep.",
    )


def unused_ranks(ranks: Sequence[Heartbeat], job_ranks: int) -> str | None:
    """A remark on one process group that is smaller than the job. A rank may have several GPUs, so it is no fault."""
    world = max((rank.world_size for rank in ranks if rank.backwards_begun), default=0)
    if not 0 < world < job_ranks or split_world(ranks, job_ranks):
        return None
    return f"The program's world size is {world}, and the job asks for {job_ranks} ranks."


def losing_batches(ranks: Sequence[Heartbeat]) -> Diagnosis | None:
    """Ranks that skip so many batches after caught OOMs that they train on other data."""

    def taken(rank: Heartbeat) -> int:
        return rank.lost_batches + rank.backwards_begun

    losers = [rank for rank in ranks if rank.lost_batches > max(_A_FEW_BATCHES, _TOLERATED_SHARE * taken(rank))]
    if not losers:
        return None
    lines = [quote([rank], f"skipped {rank.lost_batches} of {taken(rank)} training batches") for rank in losers]
    wording = Wording(
        "keeps running out of memory, and skips those batches", "keep running out of memory, and skip those batches"
    )
    return blame(Cause.OUT_OF_MEMORY, losers, [quote(losers[:1], losers[0].oom), *lines], wording=wording)


def saves_nothing(ranks: Sequence[Heartbeat]) -> bool:
    """Whether the program is seen to train with torch, and has saved nothing in any way that the probe can see."""
    if not any(rank.backwards_begun for rank in ranks):
        return False
    return not any(rank.saves or rank.cooperates or rank.saved_position != NONE for rank in ranks)
