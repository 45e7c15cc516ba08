"""A simulation of a researcher's week on 8 GPUs, with a time limit, preemption and one silent out-of-memory error.

Every duration below is an assumption. How soon clusterrun notices the error, and whether it stays in the allocation,
comes from its real rules.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.real_rules import notice
from benchmarks.results import Figure
from clusterrun.records.attempt import Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.decisions import Route, Shrink
from clusterrun.rules import recovery as rules
from clusterrun.spec.job import CheckpointSection
from clusterrun.watchdog.allocation_watch import stop_margin

MINUTE, HOUR, DAY = 60, 3600, 86400
WEEK = 7 * DAY
SEEDS_A_REPEAT = 100

TIME_LIMIT = 12 * HOUR
QUEUE_SECONDS = 30 * MINUTE
STARTUP_SECONDS = 3 * MINUTE
SAVE_SECONDS = 30
SECONDS_BETWEEN_PREEMPTIONS = DAY  # on average
# One length would favour whoever's last checkpoint happens to fall just before the time limit.
SHORTEST_EPOCH, LONGEST_EPOCH = HOUR, 3 * HOUR
LATEST_OOM = 2 * DAY  # of training, which even the slowest way reaches
NCCL_TIMEOUT = 10 * MINUTE
CHECKS_AT = (0, 9 * HOUR)  # each day. The week begins with the first, so these are 9:00 and 18:00.
SCRIPTS_MARGIN = 2 * MINUTE  # as with `--signal=USR1@120`
CLUSTERRUNS_MARGIN = stop_margin(TIME_LIMIT, CheckpointSection().timeout)


@dataclass(frozen=True)
class Luck:
    """What a week brings. It is the same for every way of running."""

    epoch_seconds: float
    oom_after: float  # this much training, where the longest batch lies
    preemptions: tuple[float, ...]

    @staticmethod
    def of(seed: int) -> Luck:
        chance = random.Random(seed)
        epoch_seconds = chance.uniform(SHORTEST_EPOCH, LONGEST_EPOCH)
        oom_after = chance.uniform(0, LATEST_OOM)
        gaps = (chance.expovariate(1 / SECONDS_BETWEEN_PREEMPTIONS) for _ in itertools.count())
        preemptions = itertools.takewhile(lambda moment: moment < WEEK, itertools.accumulate(gaps))
        return Luck(epoch_seconds, oom_after, tuple(preemptions))


@dataclass(frozen=True)
class Way:
    """A way to run the job. In all of them, SLURM requeues one that it preempts."""

    margin: float = 0  # how long before the time limit it stops training
    requeues_at_the_limit: bool = False
    saves_when_stopped: bool = False  # at the time limit, and at a preemption
    watched: bool = False  # by clusterrun


WAYS = {
    "sbatch script, checked twice a day": Way(),
    "script that requeues itself": Way(SCRIPTS_MARGIN, requeues_at_the_limit=True),
    "script that saves, and requeues itself": Way(SCRIPTS_MARGIN, requeues_at_the_limit=True, saves_when_stopped=True),
    "clusterrun, a plain program": Way(CLUSTERRUNS_MARGIN, requeues_at_the_limit=True, watched=True),
    "clusterrun, a framework or Loop": Way(
        CLUSTERRUNS_MARGIN, requeues_at_the_limit=True, saves_when_stopped=True, watched=True
    ),
}


@dataclass
class Week:
    """One way's course through one week."""

    way: Way
    luck: Luck
    clock: float = 0.0
    saved: float = 0.0  # the seconds of training that a checkpoint holds
    unsaved: float = 0.0
    batch_fits: bool = False
    helped: int = 0  # how often a person had to act

    def live(self) -> Week:
        while self.clock < WEEK:
            self.clock += QUEUE_SECONDS
            self._use_an_allocation()
        return self

    def _use_an_allocation(self) -> None:
        limit = self.clock + TIME_LIMIT - self.way.margin
        preemption = next((moment for moment in self.luck.preemptions if moment > self.clock), math.inf)
        end = min(limit, preemption, WEEK)
        while self._trains_into_the_oom(end):
            if not self._get_past_the_oom():
                return
        self._stop(saves=self.way.saves_when_stopped or end == WEEK)  # the week's end costs nobody a step
        if end == limit and not self.way.requeues_at_the_limit:
            self._wait_for_a_person()

    def _trains_into_the_oom(self, end: float) -> bool:
        """Starts the program, and trains until `end` or the error."""
        self.clock += STARTUP_SECONDS
        while self.clock < end:
            epochs = math.floor(round(self.saved / self.luck.epoch_seconds, 9))  # rounding must not undo an epoch
            to_epochs_end = (epochs + 1) * self.luck.epoch_seconds - self.saved
            to_oom = math.inf if self.batch_fits else self.luck.oom_after - self.saved
            self.unsaved = min(to_epochs_end, to_oom, end - self.clock)
            self.clock += self.unsaved
            if self.unsaved == to_oom:
                return True
            if self.unsaved < to_epochs_end:
                break
            self._stop(saves=True)
        return False

    def _get_past_the_oom(self) -> bool:
        """Returns whether the program starts again in the same allocation. The first smaller batch always fits."""
        self.batch_fits = True
        if not self.way.watched:
            self.clock += NCCL_TIMEOUT
            self._stop(saves=False)
            self._wait_for_a_person()
            return False
        seconds, diagnosis = notice("silent OOM")
        decision = rules.decide(rules.Situation(diagnosis, Outcome(steps=1), Batch(32, 1)), rules.Policy())
        if not isinstance(decision, Shrink):
            raise RuntimeError(f"The rules no longer shrink the batch after a silent OOM: {decision}")
        self.clock += seconds
        self._stop(saves=self.way.saves_when_stopped)
        return decision.routes[0] is Route.RELAUNCH

    def _stop(self, *, saves: bool) -> None:
        """Training pauses or ends, and its steps since the last checkpoint are saved or lost."""
        if saves:
            self.saved += self.unsaved
            self.clock += SAVE_SECONDS
        self.unsaved = 0.0

    def _wait_for_a_person(self) -> None:
        checks = (day * DAY + at for day in itertools.count() for at in CHECKS_AT)
        self.clock = next(check for check in checks if check >= self.clock)
        self.helped += self.clock < WEEK


def measure(_folder: Path, repeats: int) -> Iterator[Figure]:
    lucks = [Luck.of(seed) for seed in range(SEEDS_A_REPEAT * repeats)]
    weeks = {name: [Week(way, luck).live() for luck in lucks] for name, way in WAYS.items()}
    for name, lived in weeks.items():
        percents = [100 * week.saved / WEEK for week in lived]
        yield Figure("Effective training time in a week", name, percents, "%", note="simulation")
    for name, lived in weeks.items():
        yield Figure("Times that a person must act", name, [week.helped for week in lived], "", note="simulation")
