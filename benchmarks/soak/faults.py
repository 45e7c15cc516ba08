"""The kinds of fault, and the seeded runs that meet them."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.soak.plan import FRAMEWORKS, Incident, Plan, Training
from clusterrun.records.causes import Cause

EPOCHS = 18
STEPS_A_FAULT = 4
TIME_LIMIT_SECONDS = 120  # a framework must get to its first step well within it, on a busy machine too

IN_A_PASS = ("forward", "backward", "validation")
ANYWHERE = (*IN_A_PASS, "loading", "optimizer's start", "optimizer's end", "epoch's end")
OUTSIDE = "outside"  # the program waits for the soak, and then makes slow steps, in which the fault comes


@dataclass(frozen=True)
class Kind:
    places: tuple[str, ...]
    cause: Cause  # that the journal must give
    blames_its_rank: bool = True


KINDS = {
    "swallowed OOM": Kind(IN_A_PASS, Cause.OUT_OF_MEMORY),
    "raised OOM": Kind(IN_A_PASS, Cause.OUT_OF_MEMORY),
    "hang": Kind(IN_A_PASS, Cause.HANG),
    "stuck loader": Kind(("loading",), Cause.DATA_STALL),
    "SIGSTOP": Kind(ANYWHERE, Cause.KILLED),
    "SIGKILL": Kind(ANYWHERE, Cause.KILLED),
    "SIGKILL in a save": Kind(("saving",), Cause.KILLED),
    "SIGTERM": Kind((OUTSIDE,), Cause.KILLED, blames_its_rank=False),  # the ranks agree to stop, and all exit
    "killed worker": Kind((OUTSIDE,), Cause.KILLED),
    "killed supervisor": Kind((OUTSIDE,), Cause.KILLED, blames_its_rank=False),
    "time limit": Kind((OUTSIDE,), Cause.TIME_LIMIT, blames_its_rank=False),
    "preemption": Kind((OUTSIDE,), Cause.PREEMPTED, blames_its_rank=False),
    "requeue": Kind((OUTSIDE,), Cause.REQUEUED, blames_its_rank=False),
    "lost node": Kind((OUTSIDE,), Cause.NODE_FAILURE, blames_its_rank=False),
}


@dataclass(frozen=True)
class Setting:
    """Where a run takes place, and the faults that it meets there, in a seeded order."""

    name: str
    ranks: int
    kinds: tuple[str, ...]
    watchdog: dict[str, str]
    slurm: dict[str, Any] | None = None


_WITHOUT_SLURM = tuple(kind for kind in KINDS if kind not in ("time limit", "preemption", "requeue", "lost node"))
_SHORT = {"step_timeout": "6s", "pause_timeout": "20s"}
_TWO_NODES = {"nodes": 2, "tasks_per_node": 1, "memory": "8G"}

LOCAL = Setting("local", 2, _WITHOUT_SLURM, _SHORT)
# A job whose every rank is stopped counts as suspended, and is left alone.
ALONE = Setting("alone", 1, tuple(kind for kind in _WITHOUT_SLURM if kind != "SIGSTOP"), _SHORT)
# One node at most is lost, as the job needs two of the three. On the cluster, every timeout has its default.
CLUSTER = Setting(
    "cluster",
    2,
    (
        "preemption",
        "preemption",
        "requeue",
        "lost node",
        "swallowed OOM",
        "SIGKILL",
        "killed worker",
        "killed supervisor",
    ),
    {},
    _TWO_NODES | {"partition": "low", "time": "1h"},
)
# Time limits have runs of their own, in which they can't come between another fault and its verdict.
LIMITED = Setting("limited", 2, ("time limit",) * 2, {}, _TWO_NODES | {"time": f"{TIME_LIMIT_SECONDS}s"})

# Over 200 faults, of which the default count leaves out the last.
# A framework takes twice as long as Loop to start, so it gets fewer.
ROUND = (
    *((program, setting) for setting in (LOCAL, CLUSTER, LIMITED, ALONE) for program in (*FRAMEWORKS, "loop")),
    *(("loop", setting) for setting in (CLUSTER, LIMITED, *[LOCAL] * 3, *[ALONE] * 6)),
)


def runs_with_faults(seed: int, count: int) -> Iterator[Plan]:
    """With `count` faults in all. A smaller count gives the first faults of a larger one."""
    for number, (program, setting) in enumerate(itertools.cycle(ROUND), start=1):
        if count <= 0:
            return
        plan = _draw_run(f"faults-{number}-{program}-{setting.name}", program, setting, seed)
        yield replace(plan, faults=plan.faults[:count])
        count -= len(plan.faults)


def _draw_run(name: str, program: str, setting: Setting, seed: int) -> Plan:
    chance = random.Random(f"{seed}:{name}")
    kinds = chance.sample(setting.kinds, len(setting.kinds))
    faults = tuple(_draw_fault(kind, number, setting.ranks, chance) for number, kind in enumerate(kinds))
    job: dict[str, Any] = {"watchdog": setting.watchdog}
    if program == "loop":
        job |= {"batch": {"size": 32, "accumulation": 2}, "checkpoint": {"every": 3}}
    return Plan(name, Training(program, setting.ranks, EPOCHS), job, setting.slurm, faults=faults)


def _draw_fault(kind: str, number: int, ranks: int, chance: random.Random) -> Incident:
    place = chance.choice(KINDS[kind].places)
    rank = 0 if place == "saving" else chance.randrange(ranks)
    step = number * STEPS_A_FAULT + chance.randint(2, STEPS_A_FAULT)
    return Incident(kind, (rank,), step, place, share=chance.random())
