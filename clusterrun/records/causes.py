"""Why an attempt ends: the one table of causes.

Each entry holds all that clusterrun knows about a cause: its word in the journal, how a diagnosis words it, its
remedy, and the advice that `explain` gives. Recovery, the views and the cluster file's schema read this table, and keep
no list of their own.

To add a cause, add its entry here and the rule that detects it in `rules/diagnosis/`. Most often that rule is one row
in `signatures.py`, for the line that it leaves in a log.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from clusterrun.records.words import Word, Wording


class Remedy(enum.Enum):
    """What `rules/recovery.py` does about a cause, within the job's bounds."""

    SHRINK = enum.auto()
    SHRINK_ON_SUSPICION = enum.auto()  # shrink where memory may be to blame, else restart
    RESTART = enum.auto()
    NEW_ALLOCATION = enum.auto()
    EXCLUDE_NODE = enum.auto()
    OLDER_CHECKPOINT = enum.auto()
    STOP = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Traits:
    wording: Wording  # follows the culprits' names, as in "rank 3 ran out of memory"
    remedy: Remedy
    advice: str
    why_stop: str = ""  # for Remedy.STOP: why no restart is tried
    routine: bool = False  # part of life on a cluster, and no fault of the program or the machine
    costs_a_retry: bool = True  # counts against recovery.max_retries
    explains_a_hang: bool = False  # its line in a log is enough to name a hang's cause
    for_site_signatures: bool = False  # a cluster file may give more log lines for it


class Cause(Word):
    """In order of priority: where ranks fail in several ways at once, the earlier is the likelier root."""

    traits: Traits

    def __new__(cls, word: str, traits: Traits | None = None) -> Cause:
        assert traits, f"the cause {word} has no traits"
        member = str.__new__(cls, word)
        member._value_ = word
        member.traits = traits
        return member

    # fmt: off
    HARDWARE = "hardware", Traits(
        wording=Wording("met a hardware fault"),
        remedy=Remedy.EXCLUDE_NODE,
        advice="Tell your admins about the node.",
        explains_a_hang=True,
        for_site_signatures=True,
    )
    NODE_FAILURE = "node_failure", Traits(
        wording=Wording("lost a node"),
        remedy=Remedy.EXCLUDE_NODE,
        advice="Tell your admins about the node.",
    )
    STORAGE = "storage", Traits(
        wording=Wording("could not use the disk"),
        remedy=Remedy.STOP,
        why_stop="the disk needs a person's attention",
        advice="Free some space, or check the path and your quota.",
        explains_a_hang=True,
        for_site_signatures=True,
    )
    HOST_MEMORY = "host_memory", Traits(
        wording=Wording("ran out of host memory"),
        remedy=Remedy.SHRINK,
        advice="Raise resources.memory, or use fewer loader workers.",
        explains_a_hang=True,
        for_site_signatures=True,
    )
    SHARED_MEMORY = "shared_memory", Traits(
        wording=Wording("ran out of shared memory"),
        remedy=Remedy.SHRINK,
        advice="Use fewer loader workers or a smaller prefetch_factor, or ask for a larger /dev/shm.",
        explains_a_hang=True,
        for_site_signatures=True,
    )
    OUT_OF_MEMORY = "out_of_memory", Traits(
        wording=Wording("ran out of memory"),
        remedy=Remedy.SHRINK,
        advice="Lower batch.size.",
        for_site_signatures=True,
    )
    BAD_CHECKPOINT = "bad_checkpoint", Traits(
        wording=Wording("could not load a checkpoint"),
        remedy=Remedy.OLDER_CHECKPOINT,
        advice="Move the damaged checkpoint aside. With `resume:` in the job file, clusterrun falls back to the one "
        "before it.",
        for_site_signatures=True,
    )
    KILLED = "killed", Traits(
        wording=Wording("was killed from outside", "were killed from outside"),
        remedy=Remedy.RESTART,
        advice="Find out what sent the signal; the kernel's OOM killer is the usual one.",
    )
    NETWORK = "network", Traits(
        wording=Wording("met a network fault"),
        remedy=Remedy.RESTART,
        advice="If it repeats, run with env.NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME with your admins.",
        explains_a_hang=True,
        for_site_signatures=True,
    )
    DATA_STALL = "data_stall", Traits(
        wording=Wording("got no batch from its data loader", "got no batch from their data loaders"),
        remedy=Remedy.RESTART,
        advice="Look for a lock or a slow file in the data set; num_workers=0 shows where. If loading is just slow, "
        "raise watchdog.pause_timeout.",
    )
    HANG = "hang", Traits(
        wording=Wording("was stuck", "were stuck"),
        remedy=Remedy.SHRINK_ON_SUSPICION,
        advice="Read the stack above: that is where the program stood still. If it was healthy and only slow, raise "
        "the timeout named in the evidence.",
    )
    DIVERGED = "diverged", Traits(
        wording=Wording("had weights that are not finite"),
        remedy=Remedy.STOP,
        why_stop="the weights diverged, and no restart is tried after that",
        advice="Lower the learning rate, clip the gradients or look at that step's data, and resume from the last "
        "finite checkpoint. If the program recovers by itself, set recovery.on_nan=report.",
    )
    ERROR = "error", Traits(
        wording=Wording("failed"),
        remedy=Remedy.STOP,
        why_stop="the program failed, and no restart is tried after an error of its own",
        advice="Mend the error. If it may have been a passing one, resume the run as it is.",
        for_site_signatures=True,
    )
    RANK_MISMATCH = "rank_mismatch", Traits(
        wording=Wording(
            "got a collective that did not match its own", "got a collective that did not match their own"
        ),
        remedy=Remedy.STOP,
        why_stop="the ranks fell out of step, and no restart is tried after that",
        advice="Every rank must make the same collectives in the same order. Look for a branch that depends on the "
        "rank, on its data or on its clock.",
        for_site_signatures=True,
    )
    TIME_LIMIT = "time_limit", Traits(
        wording=Wording("reached the time limit"),
        remedy=Remedy.NEW_ALLOCATION,
        advice="No allocation got further than the last. Have the program save and load checkpoints, or raise "
        "resources.time.",
        routine=True,
    )
    PREEMPTED = "preempted", Traits(
        wording=Wording("was preempted", "were preempted"),
        remedy=Remedy.NEW_ALLOCATION,
        advice="",
        routine=True,
        costs_a_retry=False,
    )
    REQUEUED = "requeued", Traits(
        wording=Wording("was requeued", "were requeued"),
        remedy=Remedy.NEW_ALLOCATION,
        advice="",
        routine=True,
        costs_a_retry=False,
    )
    CANCELLED = "cancelled", Traits(
        wording=Wording("was cancelled", "were cancelled"),
        remedy=Remedy.STOP,
        why_stop="cancelled",
        advice="",
        routine=True,
    )
    # fmt: on


FAULTS = tuple(cause for cause in Cause if not cause.traits.routine)


# The ways in which a run loses its allocation through no doing of its own or its owner's.
ALLOCATION_ENDED = (Cause.TIME_LIMIT, Cause.PREEMPTED, Cause.REQUEUED, Cause.NODE_FAILURE)
