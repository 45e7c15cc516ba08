"""What a healthy program may do that looks like a fault, and the seeded runs that do it."""

from __future__ import annotations

import enum
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.soak.plan import FRAMEWORKS, STEPS_IN_AN_EPOCH, Incident, Plan, Training

EPOCHS = 4
PAUSES_A_RUN = 2
ERRORS_A_RUN = 2
TIGHT = {"step_timeout": "4s", "pause_timeout": "8s", "startup_timeout": "15s"}
SHARE_WITH_DEFAULT_TIMEOUTS = 0.1


class Length(enum.Enum):
    """A pause's seconds: under the tight timeouts, and under the defaults, whose shortest is 10 s after an OOM."""

    NONE = 0, 0
    UNDER_STEP_TIMEOUT = 2.5, 12
    UNDER_PAUSE_TIMEOUT = 6, 12
    OVER_PAUSE_TIMEOUT = 11, 12  # for one that shows work
    UNDER_STARTUP_TIMEOUT = 12, 12


class Who(enum.Enum):
    ONE = enum.auto()
    FIRST = enum.auto()
    ALL = enum.auto()


@dataclass(frozen=True)
class Kind:
    places: tuple[str, ...]
    length: Length = Length.NONE
    who: Who = Who.ONE
    programs: tuple[str, ...] = ("plain", "loop", *FRAMEWORKS)
    is_an_oom: bool = False
    skips_a_batch: bool = False
    changes_the_weights: bool = False


_ANYWHERE = ("loading", "forward", "backward", "validation", "epoch's end", "optimizer's end")

PAUSES = {
    "slow start": Kind(("start",), Length.UNDER_STARTUP_TIMEOUT),
    "slow loader": Kind(("loading",), Length.UNDER_PAUSE_TIMEOUT),
    "slow step": Kind(("forward", "backward", "optimizer's start", "optimizer's end"), Length.UNDER_STEP_TIMEOUT),
    "idle between steps": Kind(("validation", "epoch's end"), Length.UNDER_PAUSE_TIMEOUT),
    "long validation": Kind(("validation",), Length.OVER_PAUSE_TIMEOUT),
    "slow save": Kind(("saving",), Length.OVER_PAUSE_TIMEOUT, Who.FIRST),
    "rank 0 works alone": Kind(("epoch's end", "exit"), Length.OVER_PAUSE_TIMEOUT, Who.FIRST),
    "busy subprocess": Kind(("epoch's end", "validation"), Length.OVER_PAUSE_TIMEOUT),
}
ERRORS = {
    "OOM, retried": Kind(("forward",), is_an_oom=True),
    "OOM in validation": Kind(("validation",), is_an_oom=True),
    "OOM in a search": Kind(("start",), who=Who.ALL, is_an_oom=True),
    "OOM, batch skipped": Kind(
        ("forward",), who=Who.ALL, programs=("plain",), is_an_oom=True, skips_a_batch=True, changes_the_weights=True
    ),
    "infinite loss": Kind(("forward",), programs=("plain", "loop"), changes_the_weights=True),  # they have a scaler
    "caught OSError": Kind(_ANYWHERE),
    "alarming words": Kind((*_ANYWHERE, "start", "exit")),
    "failed subprocess": Kind(_ANYWHERE),
    "failed thread": Kind(_ANYWHERE),
    "own SIGUSR1": Kind(_ANYWHERE),
    "own SIGTERM": Kind(_ANYWHERE),
}
KINDS = PAUSES | ERRORS

# Programs and their ranks. Each rank costs an import of torch, and a framework's costs twice that.
_LIGHT = (("plain", 2), ("loop", 1), ("plain", 1), ("loop", 2), ("plain", 1), ("loop", 1))
ROUND = tuple(each for ranks in (2, 1) for each in (*((name, ranks) for name in FRAMEWORKS), *_LIGHT * 3))


def healthy_runs(seed: int, count: int) -> Iterator[Plan]:
    """A smaller count gives the first runs of a larger one."""
    programs = {program for program, _ in ROUND}
    pauses = {program: _deal(PAUSES, program, PAUSES_A_RUN, seed) for program in programs}
    errors = {program: _deal(ERRORS, program, ERRORS_A_RUN, seed) for program in programs}
    for number, (program, ranks) in zip(range(1, count + 1), itertools.cycle(ROUND)):
        training = Training(program, ranks, EPOCHS)
        yield _draw_run(f"healthy-{number}-{program}", training, next(pauses[program]), next(errors[program]), seed)


def _deal(kinds: dict[str, Kind], program: str, size: int, seed: int) -> Iterator[list[str]]:
    """Hands from one shuffled deck after another, so that a program with few runs still meets every kind."""
    chance = random.Random(f"{seed}:{program}")
    deck = [name for name, kind in kinds.items() if program in kind.programs]
    while True:
        chance.shuffle(deck)
        for first in range(0, len(deck), size):
            yield (deck * 2)[first : first + size]


def _draw_run(name: str, training: Training, pauses: list[str], errors: list[str], seed: int) -> Plan:
    chance = random.Random(f"{seed}:{name}")
    tight = chance.random() >= SHARE_WITH_DEFAULT_TIMEOUTS

    def draw(name: str, epoch: int) -> Incident:
        kind, steps = KINDS[name], STEPS_IN_AN_EPOCH[training.program]
        everyone = tuple(range(training.ranks))
        ranks = {Who.ONE: (chance.choice(everyone),), Who.FIRST: (0,), Who.ALL: everyone}[kind.who]
        step = epoch * steps + chance.randint(2, steps - 1)
        return Incident(name, ranks, step, chance.choice(kind.places), seconds=kind.length.value[0 if tight else 1])

    # Each pause has an epoch of its own, so that two never add up. An error shares one, and may so come just before it.
    # The last epoch is spare, since a skipped step makes the later ones late.
    epochs = chance.sample(range(EPOCHS - 1), PAUSES_A_RUN)
    oddities = (*map(draw, errors, epochs), *map(draw, pauses, epochs))
    job = {"watchdog": TIGHT if tight else {}}
    if training.program == "loop":
        job["checkpoint"] = {"every": 2}
    return Plan(name, training, job, oddities=oddities)
