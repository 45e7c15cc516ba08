"""Why a run that holds GPUs may not be training on them."""

from __future__ import annotations

from clusterrun.records.words import Word


class Reason(Word):
    # Outside an attempt
    SETUP = "setup"
    BEFORE = "before"
    STAGE = "stage"
    AFTER = "after"
    RECOVERY = "recovery"  # from a failed attempt to the next one, or to the end of the allocation

    STARTUP = "startup"  # from the end of `setup` to an attempt's first step, but for the three phases above

    # After an attempt's first step
    DATA_WAIT = "data_wait"
    STRAGGLER = "straggler"
    STALL = "stall"  # no rank steps, and none is seen to work
    UNUSED_GPUS = "unused_gpus"  # some of the job's GPUs do nothing, while others work

    # These three describe a moment. No time is counted as wasted under them.
    OTHER_WORK = "other_work"  # no steps, but visible work, such as a validation
    NONE = "none"
    UNKNOWN = "unknown"


WASTE = tuple(reason for reason in Reason if reason not in (Reason.OTHER_WORK, Reason.NONE, Reason.UNKNOWN))
