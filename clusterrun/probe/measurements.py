"""Everything that the probe measures, in one table.

An entry says how a measurement is stored in the slot, and how the worker makes a heartbeat's field of the same name out
of the slots of a rank's processes. `slot.py` builds its struct from the table, and `worker/observer.py` fills in
heartbeats from it. To add a measurement, add its entry here and, for the type checker, its field to `Heartbeat`.

The worker and the program may be of different releases. So **a new stored entry goes at the end of `STORED`, and 0
means that nothing was measured**: an older worker never maps it, and a newer worker reads 0 from an older slot.
"""

from __future__ import annotations

import enum
from typing import Any, Callable, NamedTuple

NONE = -1
EXHAUSTED = "exhausted"  # the usual `epoch_end`
START_STEPS = 5  # a checkpoint that is loaded within these still counts as the one that the program resumed from


class Combine(enum.Enum):
    """How the values of a rank's processes become one. A rank may have a launcher, helpers and earlier stages."""

    SUM = enum.auto()
    HIGHEST = enum.auto()
    MAIN = enum.auto()  # that of the main process: the one that trains, or else any that lives
    TRAINER = enum.auto()  # that of the process that has made steps, even if a helper outlives it
    LINES = enum.auto()  # the distinct lines of all


class When(enum.Enum):
    """When a heartbeat carries the measurement."""

    ALWAYS = enum.auto()
    ALIVE = enum.auto()  # while the main process lives
    STALLED = enum.auto()  # while it lives and makes no progress


class Unfinished(enum.IntEnum):
    """Whether a rank has begun a collective that has not completed, by NCCL's flight recorder."""

    UNKNOWN = 0
    NONE = 1
    SOME = 2


class Measurement(NamedTuple):
    name: str
    combine: Combine | None = None  # None for one that is not copied into heartbeats
    when: When = When.ALWAYS
    initial: int = 0
    text_bytes: int = 0  # for a text; anything else is stored as a 64-bit integer
    formula: Callable[[Any], object] | None = None  # for one that is computed from the slot's other fields


STORED = (
    Measurement("pid", Combine.MAIN),
    Measurement("rank", initial=NONE),  # until the environment or a process group tells
    Measurement("world_size", Combine.TRAINER),  # 0 until a process group exists
    Measurement("beats"),
    Measurement("backwards_begun", Combine.SUM),
    Measurement("backwards"),
    Measurement("optimizer_steps"),
    Measurement("batches", Combine.SUM),
    Measurement("loader_workers", Combine.MAIN),
    Measurement("collectives", Combine.MAIN),  # in all its process groups
    # A position is a step's number over the whole run, where the program says it.
    Measurement("position", Combine.HIGHEST, initial=NONE),
    Measurement("total_position", Combine.HIGHEST, initial=NONE),
    Measurement("resumed_position", Combine.HIGHEST, initial=NONE),
    Measurement("saved_position", Combine.HIGHEST, initial=NONE),
    Measurement("rescuable_position", Combine.MAIN, When.ALIVE, initial=NONE),
    Measurement("saves", Combine.SUM),
    Measurement("loads", Combine.SUM),
    Measurement("saving", Combine.MAIN, When.ALIVE),  # the saves that are under way
    Measurement("cooperates", Combine.MAIN),  # it saves a checkpoint when asked to stop
    Measurement("stop_seen", Combine.HIGHEST),
    Measurement("accumulates", Combine.MAIN),
    Measurement("inside_step"),
    Measurement("phase_changes", Combine.MAIN),
    Measurement("phase_timeout_ms"),
    Measurement("ooms", Combine.SUM),
    Measurement("oom_progress", initial=NONE),  # `progress` at the last out-of-memory error
    Measurement("oom_passes"),  # and `passes`
    Measurement("samples"),
    Measurement("forwards"),  # forward passes that the sampler met, far fewer than were run
    Measurement("new_stacks", Combine.MAIN),
    Measurement("frozen_on_cuda"),
    Measurement("dump_signal"),  # the signal at which the process dumps its stack, or 0
    Measurement("rescues_answered", Combine.MAIN),
    Measurement("data_ms", Combine.SUM),
    Measurement("compute_ms", Combine.SUM),
    Measurement("sync_ms", Combine.SUM),  # backward passes and collectives, in which a rank may wait for others
    Measurement("other_ms", Combine.SUM),
    Measurement("stop_requested"),  # written by the worker
    Measurement("rescues_requested"),  # likewise
    Measurement("activity", text_bytes=32),
    Measurement("call", text_bytes=64),
    Measurement("phase", Combine.MAIN, When.ALIVE, text_bytes=128),
    Measurement("oom", Combine.MAIN, text_bytes=512),
    Measurement("handling", Combine.MAIN, When.STALLED, text_bytes=512),
    Measurement("rescue_failure", Combine.MAIN, text_bytes=512),
    Measurement("metrics", text_bytes=1024),  # JSON
    Measurement("notes", Combine.LINES, text_bytes=4096),
    Measurement("stack", Combine.MAIN, When.STALLED, text_bytes=8192),
    Measurement("sigterms"),  # from other processes, which the program handled
    Measurement("steps_at_sigterm"),  # `steps` at the last of them
    Measurement("first_position_plus_one"),  # of the first `beat(step)`
    Measurement("optimizer_steps_with_gradients"),
    Measurement("oom_errors", Combine.SUM),  # each one, where `ooms` has one for all between two steps
    Measurement("lost_batches", Combine.SUM),
    Measurement("later_optimizers", Combine.SUM),  # those begun or reset long after the program's first step
    Measurement("checkpoints_saved", Combine.SUM),  # saves of weights since training began
    Measurement("save_held", Combine.HIGHEST),
    Measurement("saves_allowed"),  # written by the worker
    Measurement("last_checkpoint", Combine.TRAINER, text_bytes=1024),  # its inode and its path
    # Only rank 0 fills these in, to keep the heartbeats of a large job small.
    Measurement("files_read", Combine.LINES, text_bytes=4096),  # at the start: a fingerprint, a kind and a path
    Measurement("files_made", Combine.LINES, text_bytes=4096),  # before training began: fingerprints
    Measurement("first_steps", Combine.LINES, text_bytes=256),  # JSON, one line for each process that trains
    Measurement("seen_batches", Combine.TRAINER, text_bytes=512),  # JSON
    Measurement("divergence", Combine.TRAINER, text_bytes=2048),  # JSON, while the weights are not finite
    Measurement("attachment", Combine.TRAINER, text_bytes=768),  # JSON, from a framework's integration
    Measurement("sees_torch", Combine.HIGHEST),
    Measurement("replays"),  # of CUDA graphs that hold no optimizer's step
    Measurement("step_entered_plus_one"),  # `progress` when the step under way began
    Measurement("left_loop", Combine.MAIN),
    # The system's ids of the program's Python threads, while it is frozen on CUDA.
    Measurement("training_thread"),
    Measurement("other_threads", text_bytes=256),
    # Process groups
    Measurement("groups", Combine.MAIN, When.STALLED, text_bytes=1024),  # "name=collectives", for each
    Measurement("collectives_at_step"),  # `collectives` when the last step ended
    Measurement("unfinished", Combine.MAIN, When.STALLED),
    Measurement("inspections_requested"),  # written by the worker
    Measurement("inspections_answered"),
    Measurement("latest_collectives", Combine.MAIN, text_bytes=4096),  # JSON, after an inspection
    # Loaders. A batch is "aside" if it is not known to be trained on, as validation's are.
    Measurement("batches_asked", Combine.SUM),
    Measurement("training_batches", Combine.SUM),
    Measurement("epoch_batches", Combine.TRAINER),
    Measurement("epoch_length", Combine.TRAINER),
    Measurement("epoch_end", Combine.TRAINER, text_bytes=64),  # EXHAUSTED, or the class of the loader's error
    Measurement("last_batch_aside", Combine.TRAINER),
    Measurement("batch_aside", text_bytes=64),  # the size of the last such batch, in words
    # More of the last out-of-memory error
    Measurement("oom_outside_training", Combine.MAIN),
    Measurement("oom_batch", Combine.MAIN, text_bytes=64),  # `batch_aside`, if it came in such a batch
    Measurement("oom_samples", Combine.MAIN, text_bytes=768),  # the batch's indices
    # The end
    Measurement("ran_to_its_end", Combine.MAIN),
    Measurement("exit_progress_plus_one"),  # `progress` at `exit_stack`
    Measurement("exit_stack", text_bytes=4096),  # of an exit with a bad status, or of a crash
    Measurement("exit_message", text_bytes=256),  # where that status was a text
    Measurement("exited_in_a_handler"),  # of an exception
    Measurement("first_pass_ms", Combine.HIGHEST),  # the longest from a forward pass in a new place to its backward
)


def _beats_only(slot: Any) -> bool:
    return slot.beats > 0 and not (slot.backwards_begun or slot.optimizer_steps)


def _steps_since_sigterm(slot: Any) -> int:
    return max(0, int(slot.steps - slot.steps_at_sigterm)) if slot.sigterms else NONE


def _progress(slot: Any) -> int:
    return int(slot.beats + slot.backwards + slot.optimizer_steps + slot.replays)


def _in_step(slot: Any) -> bool:
    return bool(slot.inside_step or slot.step_entered_plus_one == slot.progress + 1)


COMPUTED = (
    Measurement("progress", Combine.SUM, formula=_progress),
    Measurement("in_step", formula=_in_step),
    Measurement("exited_in_this_step", formula=lambda slot: slot.exit_progress_plus_one == slot.progress + 1),
    Measurement(
        "collectives_after_step",
        Combine.MAIN,
        When.STALLED,
        formula=lambda slot: slot.collectives > slot.collectives_at_step,
    ),
    Measurement("steps", Combine.SUM, formula=lambda slot: slot.beats or slot.optimizer_steps or slot.backwards),
    Measurement("passes", Combine.MAIN, formula=lambda slot: slot.batches + slot.forwards),
    Measurement("started", Combine.MAIN, formula=lambda slot: slot.steps > 0),
    Measurement("beats_only", Combine.MAIN, formula=_beats_only),
    Measurement("oom_fresh", Combine.MAIN, formula=lambda slot: slot.oom_progress == slot.progress),
    Measurement("oom_unanswered", Combine.MAIN, formula=lambda slot: slot.oom_fresh and slot.oom_passes == slot.passes),
    Measurement("phase_timeout", Combine.MAIN, When.ALIVE, formula=lambda slot: slot.phase_timeout_ms / 1000),
    Measurement("first_position", Combine.TRAINER, formula=lambda slot: slot.first_position_plus_one - 1),
    Measurement("steps_since_sigterm", Combine.TRAINER, formula=_steps_since_sigterm),
)

REPORTED = tuple(measurement for measurement in STORED + COMPUTED if measurement.combine)
