"""A simulation of effective training time. The real rules notice each failure, name its cause and choose the route.

Every duration below is an assumption.
"""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.real_rules import STEP_SECONDS, notice
from benchmarks.results import Figure
from clusterrun.records.attempt import Attempt, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.decisions import Action, Route
from clusterrun.rules import recovery as rules

MINUTE, HOUR, DAY = 60, 3600, 86400
RUN_SECONDS = 54 * DAY
# Published by Meta: the first two for its research clusters, the last for Llama 3.
SECONDS_BETWEEN_FAILURES = {8: 47.7 * DAY, 1024: 7.9 * HOUR, 16384: 54 * DAY / 419}
SHARES = {"hang": 0.1, "hardware": 0.6, "network": 0.3}

SAVE_EVERY_SECONDS, SAVE_SECONDS = 15 * MINUTE, 30
STARTUP_SECONDS = 3 * MINUTE
QUEUE_SECONDS = 5 * MINUTE
FIXED_TIMEOUT_SECONDS = 10 * MINUTE
RULES = rules.Policy(max_attempts=10_000)  # the default would end the larger runs
BATCH = Batch(None, 1)  # none of these failures is about memory


@dataclass(frozen=True)
class Recovery:
    seconds: float  # until the program is started again
    keeps_unsaved_steps: bool = False


Policy = Callable[[str, bool, list[Attempt]], Recovery]  # the kind of failure, whether the run got further, its past


def fixed_timeout(kind: str, _further: bool, _earlier: list[Attempt]) -> Recovery:
    return Recovery(QUEUE_SECONDS + FIXED_TIMEOUT_SECONDS * (kind == "hang"))


def watchdog(kind: str, further: bool, earlier: list[Attempt], *, rescues: bool) -> Recovery:
    seconds, diagnosis = notice(kind)
    outcome = Outcome(steps=int(further), further=further)
    decision = rules.decide(rules.Situation(diagnosis, outcome, BATCH, earlier), RULES)
    earlier.append(
        Attempt(len(earlier) + 1, None, BATCH, (), 0, diagnosis=diagnosis, outcome=outcome, decision=decision)
    )
    if decision.action is Action.STOP:
        return Recovery(RUN_SECONDS)
    queued = decision.routes[0] is not Route.RELAUNCH
    return Recovery(seconds + SAVE_SECONDS * rescues + QUEUE_SECONDS * queued, keeps_unsaved_steps=rescues)


def effective_percent(policy: Policy, gpus: int, seed: int) -> float:
    """Failures strike at random while the program runs, its start-up included. A seed gives every policy the same."""
    chance, earlier = random.Random(seed), list[Attempt]()
    clock = kept = 0.0
    while clock < RUN_SECONDS:
        life = min(chance.expovariate(1 / SECONDS_BETWEEN_FAILURES[gpus]), RUN_SECONDS - clock)
        (kind,) = chance.choices(list(SHARES), list(SHARES.values()))
        saves, rest = divmod(max(0.0, life - STARTUP_SECONDS), SAVE_EVERY_SECONDS + SAVE_SECONDS)
        clock += life
        recovery = policy(kind, life > STARTUP_SECONDS, earlier) if clock < RUN_SECONDS else Recovery(0, True)
        unsaved = min(rest, SAVE_EVERY_SECONDS) // STEP_SECONDS * STEP_SECONDS
        kept += saves * SAVE_EVERY_SECONDS + unsaved * recovery.keeps_unsaved_steps
        clock += recovery.seconds
    return 100 * kept / RUN_SECONDS


POLICIES: dict[str, Policy] = {
    "10 min timeout, requeue": fixed_timeout,
    "clusterrun, no rescue": functools.partial(watchdog, rescues=False),
    "clusterrun, Loop's rescue": functools.partial(watchdog, rescues=True),
}


def measure(_folder: Path, repeats: int) -> Iterator[Figure]:
    for gpus, (name, policy) in itertools.product(SECONDS_BETWEEN_FAILURES, POLICIES.items()):
        percents = [effective_percent(policy, gpus, seed) for seed in range(7 * repeats)]
        yield Figure(f"Effective training time, {gpus:,} GPUs", name, percents, "%", note="simulation")
