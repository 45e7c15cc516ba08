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
from typing import Any, Callable, Iterator, List, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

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
    shared: list[str]  # from each rank, as JSON: its batches, or else its random state at the epoch's beginning
    checksums: list[int] | None = None  # where they are not listed, of this rank's first batch, first two, and so on
    loaded: dict[str, Any] | None = None  # the place that it was resumed at, until a batch is taken from there

    def place(self, done: int, rank: int, end: int | None = None) -> dict[str, Any]:
        """For a checkpoint, after `done` batches. `end` is where the framework ends the epoch, if it does so early."""
        if self.loaded or not self.shared:
            return self.loaded or {}
        ranks = [json.loads(text) for text in self.shared]
        if self.checksums is None:
            left = [batches[done:end] for batches in ranks]
            return {"rest": json.dumps({"size": self.size, "ranks": left}, separators=(",", ":"))}
        checksum = self.checksums[done - 1] if 0 < done <= len(self.checksums) else None
        replay = {"size": self.size, "done": done, "rank": rank, "checksum": checksum, "ranks": ranks}
        return {"replay": json.dumps(replay)}


class _Resumed(NamedTuple):
    done: int  # batches
    yields_those: bool
    replay: dict[str, Any]  # empty where the rest is listed


class RecordedBatches:
    """Stands in for a loader's batch sampler while the framework starts that loader."""

    def __init__(self, loader: DataLoader[Any], ranks: Ranks, job_size: int | None, *, lists_any: bool) -> None:
        self.program_sampler: Any = loader.batch_sampler
        self.batches: list[Indices] = []  # of the epoch under way, where it is listed
        self.at_the_place: Callable[[], None] = lambda: None  # called just before the first batch after a resume
        self.generators = _generators_of(loader)
        self._ranks = ranks
        self._fixed_size = fixed_batch_size(loader)
        self._size = self._fixed_size or job_size
        is_short_enough = _samples(self.program_sampler) * ranks.size <= _MOST_SAMPLES
        self._lists = is_short_enough and (lists_any or _can_be_listed_ahead(self.program_sampler))
        self.epoch = Epoch(self._size, [])
        self._random_state = RandomState()  # at the epoch's beginning
        self._resumed: _Resumed | None = None
        # A loader passes us by if its `__iter__` is a generator, or if its persistent workers were started earlier.
        self._is_read = False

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

    def __reduce__(self) -> Any:
        """A spawned worker may be sent the loader itself. It gets the program's sampler."""
        return operator.getitem, ([self.program_sampler], 0)

    def __len__(self) -> int:
        return len(self.program_sampler)

    def __iter__(self) -> Iterator[Indices]:
        # A loader with workers calls this twice and reads only the second. The sampler is started each time, as it
        # would be without us, since starting it may draw random numbers.
        if self._resumed and self._resumed.replay:
            RandomState.from_json(self._resumed.replay["ranks"][self._ranks.rank]).restore(self.generators)
        self._random_state = RandomState.now(self.generators)
        return self._draw(iter(self.program_sampler))

    def _draw(self, drawn: Iterator[Indices]) -> Iterator[Indices]:
        self._is_read = True
        resumed = self._resumed
        self._resumed = None
        self.epoch = Epoch(self._size, [], loaded=self.epoch.loaded if resumed else None)
        if resumed and not resumed.replay:
            drawn = iter(self.batches)
        elif self._lists:
            self.batches = [copy.copy(batch) for batch in drawn]  # a sampler may fill the same list again
            drawn = iter(self.batches)
        else:
            self.batches = []
            self.epoch = self.epoch._replace(checksums=[])
            drawn = _with_checksums(drawn, self.epoch.checksums)
        if resumed:
            for batch in itertools.islice(drawn, resumed.done):
                if resumed.yields_those:
                    yield batch
            self._check_the_replay(resumed)
            self.at_the_place()
        yield from drawn

    def _check_the_replay(self, resumed: _Resumed) -> None:
        replay = resumed.replay
        is_checked_here = replay and replay["rank"] == self._ranks.rank and replay["checksum"] is not None
        if is_checked_here and (self.epoch.checksums or [])[resumed.done - 1 : resumed.done] != [replay["checksum"]]:
            tell("The program's sampler drew another order than before: this epoch may repeat and skip data.")

    def share(self) -> None:
        """Tell the other ranks this epoch's batches. All ranks must call this, once its first batch is drawn."""
        try:
            is_listed = self.epoch.checksums is None
            value = list(map(list, self.batches)) if is_listed else self._random_state.as_json()
            own = json.dumps(value, default=operator.index, separators=(",", ":"))
        except TypeError:  # the indices are no plain values
            own = ""
        shared = self._ranks.gather(own if self._is_read else "")
        self.epoch = self.epoch._replace(shared=shared if all(shared) else [], loaded=None)

    def go_on(self, place: dict[str, Any], length: float, *, multiple: int = 1, skips: bool = True) -> int | None:
        """Make the next epoch begin at a saved `place`. Returns how many batches count as done, or None if it can't.

        `length` is that of a whole epoch now. Where the batches have been cut anew, the count is raised to a
        `multiple`. Without `skips`, the batches that are done are yielded, for a loader that passes over them itself.
        """
        replay = json.loads(place.get("replay", "{}"))
        if place.get("rest"):
            rest = self.share_of(place["rest"])
            done = int(max(0, length - len(rest)))
            done += -done % multiple if rest else 0
            self.batches = [[]] * done + rest
        elif replay and (replay["size"], len(replay["ranks"])) == (self._size, self._ranks.size):
            done = replay["done"]
        else:
            return None
        self._resumed = _Resumed(done, not skips, replay)
        self.epoch = self.epoch._replace(loaded={key: place[key] for key in ("rest", "replay") if key in place})
        return done

    def begin_afresh(self) -> None:
        """Take `go_on` back, for an epoch that has no batch left: the framework may never read it."""
        self._resumed = None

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


def _with_checksums(drawn: Iterator[Indices], checksums: Any) -> Iterator[Indices]:
    checksum = 0
    for batch in drawn:
        checksum = zlib.crc32(repr(batch).encode(errors="replace"), checksum)
        checksums.append(checksum)
        yield batch


def _can_be_listed_ahead(sampler: Any) -> bool:
    """Whether reading the whole epoch at once draws what reading it batch by batch would."""
    if type(sampler).__iter__.__qualname__.startswith("DistributedSampler"):
        return True  # it and its wrappers list the epoch themselves
    if type(sampler).__iter__ is RandomSampler.__iter__ and sampler.generator is not None:
        return False  # it draws once more when it is read past its end, which a framework may never do
    is_known = getattr(type(sampler).__iter__, "__module__", "builtins").partition(".")[0] in _KNOWN_PACKAGES
    if not is_known:
        return False
    inner = vars(sampler).get("sampler") if inspect.isgeneratorfunction(type(sampler).__iter__) else None
    return inner is None or not hasattr(type(inner), "__iter__") or _can_be_listed_ahead(inner)


def _generators_of(loader: DataLoader[Any]) -> list[torch.Generator]:
    owners = loader, getattr(loader.batch_sampler, "sampler", None)
    given = [getattr(owner, "generator", None) for owner in owners]
    return list({id(each): each for each in given if isinstance(each, torch.Generator)}.values())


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
