"""The rest of an epoch, kept in a framework's checkpoint as the batches that no optimizer step has used yet.

A count of batches, which is all that SpeechBrain and Lightning keep, means other samples at another batch size, and
can't be scaled where batches are filled by duration. The ranks tell one another their batches as each epoch begins, so
that any of them can later save alone.

Listing an epoch ahead could change what a sampler of the program's own draws. Such a sampler is read as it goes. On a
resume it is run again from the random state of the epoch's beginning, and the batches that are done are passed over.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import json
import math
import operator
import zlib
from typing import Any, Iterator, List, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from ..notes import tell
from .randomness import RandomState
from .ranks import Ranks

Indices = List[Any]  # of one batch
_MOST_SAMPLES = 20_000_000  # in an epoch, over all ranks: each of them holds the whole list, as text
# Their samplers draw an epoch at once, or from a generator of their own.
_KNOWN_PACKAGES = ("builtins", "torch", "speechbrain", "lightning", "lightning_fabric", "pytorch_lightning")


def fixed_batch_size(loader: object) -> int | None:
    """The size of the loader's batches. None where they vary in size, or the loader doesn't make them."""
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


class Epoch(NamedTuple):
    """What is known of an epoch's batches. It is good for any place in that epoch, also once the next has begun."""

    size: int | None
    listed: list[str]  # each rank's batches, as JSON; empty if they were not listed
    checksums: list[int]  # or else this rank's batches so far: of the first, the first two, and so on
    random_state: RandomState | None
    loaded: dict[str, Any] | None = None  # the place that it was resumed at, until a batch is taken from there

    def place(self, done: int, rank: int, end: int | None = None) -> dict[str, Any]:
        """For a checkpoint, after `done` batches. `end` is where the framework ends the epoch, if it does so early."""
        if self.loaded:
            return self.loaded
        if self.listed:
            left = [json.loads(batches)[done:end] for batches in self.listed]
            return {"rest": json.dumps({"size": self.size, "ranks": left}, separators=(",", ":"))}
        if self.random_state is None or done > len(self.checksums):
            return {}
        checksum = self.checksums[done - 1] if done else 0
        return {"replay": json.dumps([self.size, done, checksum, self.random_state.as_json(rank)])}


class RecordedBatches:
    """Stands in for a loader's batch sampler while the framework starts that loader."""

    def __init__(self, loader: DataLoader[Any], ranks: Ranks, job_size: int | None, *, lists_any: bool) -> None:
        self.program_sampler: Any = loader.batch_sampler
        self._ranks = ranks
        self._fixed_size = fixed_batch_size(loader)
        self._size = self._fixed_size or job_size
        is_short_enough = _samples(self.program_sampler) * ranks.size <= _MOST_SAMPLES
        self._lists = is_short_enough and (lists_any or _can_be_listed_ahead(self.program_sampler))
        self.batches: list[Indices] = []  # of the epoch under way, where it is listed
        self.epoch = Epoch(self._size, [], [], None)
        self._skip: int | None = None
        self._replay: list[Any] | None = None

    @classmethod
    def of(cls, loader: object, ranks: Ranks, job_size: int | None, *, lists_any: bool) -> RecordedBatches | None:
        """None if the loader draws no lists of indices, or keeps its place itself."""
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        if loader.batch_sampler is None or hasattr(loader, "load_state_dict"):
            return None
        return cls(loader, ranks, job_size, lists_any=lists_any)

    def __getattr__(self, name: str) -> Any:
        """The program and the framework look here for `set_epoch`, `sampler` and the like."""
        if name.startswith("_") or name == "program_sampler":
            raise AttributeError(name)
        return getattr(self.program_sampler, name)

    def __len__(self) -> int:
        return len(self.program_sampler)

    def __iter__(self) -> Iterator[Indices]:
        # A loader with workers calls this twice and reads only the second. The sampler is started each time, as it
        # would be without us, since starting it may draw random numbers.
        if self._lists:
            return self._listed(iter(self.program_sampler))
        if self._replay:
            self._restore_randomness(self._replay[-1])
        return self._as_they_come(RandomState.now(), iter(self.program_sampler))

    def _listed(self, drawn: Iterator[Indices]) -> Iterator[Indices]:
        skip = self._skip
        self._skip = None
        if skip is None:
            self.batches = [copy.copy(batch) for batch in drawn]  # a sampler may fill the same list again
            self.epoch = Epoch(self._size, [], [], None)
        yield from self.batches[skip:]

    def _as_they_come(self, random_state: RandomState, drawn: Iterator[Indices]) -> Iterator[Indices]:
        _, done, expected, saved_state = self._replay or (None, 0, 0, {})
        skip = self._skip or 0
        self._replay = self._skip = None
        self.epoch = Epoch(self._size, [], [], random_state, self.epoch.loaded if done else None)
        checksum = 0
        for count, batch in enumerate(drawn, start=1):
            checksum = zlib.crc32(repr(batch).encode(errors="replace"), checksum)
            self.epoch.checksums.append(checksum)
            if count == done and saved_state["rank"] == self._ranks.rank and checksum != expected:
                tell("The program's sampler drew another order than before: this epoch may repeat and skip data.")
            if count > skip:
                yield batch

    def _restore_randomness(self, saved: dict[str, Any]) -> None:
        state = RandomState.for_rank(saved, self._ranks.rank)
        if state is not None:
            state.restore()

    def share(self) -> None:
        """Tell the other ranks this epoch's batches. All ranks must call this, once its first batch is drawn."""
        try:
            batches = list(map(list, self.batches))
            own = json.dumps(batches, default=operator.index, separators=(",", ":")) if self._lists else ""
        except TypeError:  # the indices are no plain values
            own = ""
        listed = self._ranks.gather(own)
        self.epoch = self.epoch._replace(listed=listed if all(listed) else [], loaded=None)

    def go_on(self, place: dict[str, Any], length: float, *, multiple: int = 1, skips: bool = True) -> int | None:
        """Make the next epoch begin at a saved `place`. Returns how many batches count as done, or None if it can't.

        `length` is that of a whole epoch now. Where the batches have been cut anew, the count is raised to a
        `multiple`. Without `skips`, the batches that are done are yielded, for a loader that passes over them itself.
        """
        if place.get("rest"):
            rest = self.share_of(place["rest"])
            done = int(max(0, length - len(rest)))
            done += -done % multiple if rest else 0
            self._lists = True
            self.batches = [[]] * done + rest
        elif place.get("replay") and not self._lists:
            replay = json.loads(place["replay"])
            size, done = replay[:2]
            if size != self._size:
                return None
            self._replay = replay
        else:
            return None
        self._skip = done if skips else 0
        self.epoch = self.epoch._replace(loaded={key: place[key] for key in ("rest", "replay") if key in place})
        return done

    def begin_afresh(self) -> None:
        """Take `go_on` back, for an epoch that has no batch left: the framework may never read it."""
        self._skip = self._replay = None

    def share_of(self, rest: str) -> list[Indices]:
        """This rank's share of a saved rest, cut to the present batch size."""
        saved = json.loads(rest)
        in_order = [batch for turn in itertools.zip_longest(*saved["ranks"]) for batch in turn if batch]
        pieces = [piece for batch in in_order for piece in cut_evenly(batch, self._pieces(batch, saved["size"]))]
        return _even_out(pieces, self._ranks.size)[self._ranks.rank :: self._ranks.size]

    def _pieces(self, batch: Indices, old_size: int | None) -> int:
        if self._fixed_size:
            return math.ceil(len(batch) / self._fixed_size)
        return min(len(batch), math.ceil(old_size / self._size)) if old_size and self._size else 1


def cut_evenly(batch: list[Any], pieces: int) -> list[list[Any]]:
    return [batch[len(batch) * n // pieces : len(batch) * (n + 1) // pieces] for n in range(pieces)]


def _can_be_listed_ahead(sampler: Any) -> bool:
    """Whether reading the whole epoch at once draws what reading it batch by batch would."""
    if type(sampler).__iter__.__qualname__.startswith("DistributedSampler"):
        return True  # it and its wrappers list the epoch themselves
    is_known = getattr(type(sampler).__iter__, "__module__", "builtins").partition(".")[0] in _KNOWN_PACKAGES
    if not is_known:
        return False
    inner = vars(sampler).get("sampler") if inspect.isgeneratorfunction(type(sampler).__iter__) else None
    return inner is None or not hasattr(type(inner), "__iter__") or _can_be_listed_ahead(inner)


def _samples(batch_sampler: Any) -> float:
    """About how many samples an epoch has, or infinity if that is unknown.

    A BatchSampler has `__len__` even where its sampler has none, and then it may never end.
    """
    try:
        return len(batch_sampler) * (getattr(batch_sampler, "batch_size", None) or 1)
    except (TypeError, NotImplementedError):
        return math.inf


def _even_out(batches: list[Indices], ranks: int) -> list[Indices]:
    """Split batches until every rank has equally many, since a rank with fewer would hang the others.

    A sample is repeated only where all batches are single samples.
    """
    while len(batches) % ranks:
        place = max(range(len(batches)), key=lambda n: (len(batches[n]), n))
        batch = batches[place]
        batches[place : place + 1] = cut_evenly(batch, 2) if len(batch) > 1 else [batch, batch]
    return batches
