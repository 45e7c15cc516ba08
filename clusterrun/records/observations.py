"""What was seen of a program in one attempt, and what the rules made of that. None stands for "not seen"."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadFile:
    fingerprint: str  # of its contents
    holds_weights: bool
    path: str


@dataclass(frozen=True)
class FirstStep:
    """The weights just before the first optimizer step."""

    seed: str
    weights: int  # a checksum of a few of them
    writes: int  # how often they had been changed in place, by initialisation or by loading
    optimizer_restored: bool


@dataclass(frozen=True)
class SeenBatches:
    """Rank 0's latest training batches. A count is 0 where nothing was seen."""

    batches: int = 0  # how many these figures rest on
    samples: int = 0  # in a typical one
    samples_vary: bool = False
    samples_declared: bool = False  # by the loader, rather than read off a tensor's shape
    elements: int = 0  # in the largest tensor of a large one
    elements_vary: bool = False
    from_inputs: bool = False  # the program has no DataLoader, so these are its model's inputs
    steps: int = 0
    batches_in_a_step: int = 0
    passes_in_a_step: int = 0  # backward passes


@dataclass(frozen=True)
class Attachment:
    """What a framework's integration says of the fit under way."""

    framework: str
    parts: int = 1  # above 1 once it has cut a batch
    obstacle: str = ""  # why it can't cut, and what to do instead
    least_samples: int = 1  # in a part
    size: int | None = None  # the job's size and accumulation that its loader's batches go with
    accumulation: int = 1
    later_fit: bool = False  # the program has finished other fits before this one


@dataclass(frozen=True)
class Observations:
    ranks: int = 0  # that made a backward pass
    first_position: int | None = None  # the first step that the program named
    first_step: FirstStep | None = None
    trains_several_times: bool = False  # in stages or folds
    files_read: tuple[ReadFile, ...] = ()  # at its start
    files_made: tuple[str, ...] = ()  # the fingerprints of what it saved before it trained
    checkpoints_saved: int = 0
    last_checkpoint: str = ""  # the path that it was written to
    last_checkpoint_inode: int = 0  # which finds it again after a rename
    batches: SeenBatches = SeenBatches()
    caught_ooms: int = 0
    lost_batches: int = 0
    attachment: Attachment | None = None


@dataclass(frozen=True)
class MemoryGrowth:
    """Memory that grew steadily through an attempt."""

    rank: int
    holder: str  # "process", "children" or "gpu"
    first_step: int
    first_bytes: int
    last_step: int
    last_bytes: int


@dataclass(frozen=True)
class Start:
    """Where an attempt began."""

    started_over: bool | None = None
    resumed_from: str | None = None
    foreign: bool = False  # that checkpoint was there before the run had trained at all
    restored_unseen: bool = False  # its weights came from somewhere, in a way that the probe can't see


@dataclass(frozen=True)
class ShrinkEffect:
    """What a shrink did to the program's batches."""

    size_took: bool
    accumulation_ignored: bool
    effective_changed: bool
    seen: str  # the figures before and after, in words
