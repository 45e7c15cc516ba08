"""Simulated jobs, seen through late and unreadable files from workers whose clocks run at their own rates."""

import bisect
import itertools
import math
import random
from dataclasses import dataclass, field

import pytest

from clusterrun.probe.stacks.activity import DEVICE_SYNC, GRADIENT_SYNC, Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.stalls.deadlines import Deadlines, Timeouts
from tests.support.covering import cases

DEFAULTS = Timeouts(step=None, pause=900, startup=1800, busy=14400)
PASSES = 150


@dataclass
class Stretch:
    """Until `end`, `rank` does `activity` while the others wait for it."""

    end: float
    steps: int
    rank: int
    activity: Activity
    works: bool = False
    oom: bool = False
    leader: dict = field(default_factory=dict)  # more of its heartbeat, in which RISING stands for a counter
    peers: dict = field(default_factory=dict)


RISING = object()
CAUGHT = {"ooms": 1, "oom_fresh": True, "oom_unanswered": True}
COMPUTES = {"computing_ticks": RISING}
SPINS = COMPUTES | {"activity": Activity.FORWARD, "call": DEVICE_SYNC, "gpu_spins": True}
GATHERS = {"activity": Activity.COLLECTIVE, "call": "all_gather", "collectives_after_step": True}
ODD_PAUSES = {  # the leader's activity, more of its heartbeat, and more of its peers'
    "an OOM that validation has handled": (Activity.OTHER, CAUGHT | {"oom_outside_training": True}, {}),
    "a search for the batch size": (Activity.OTHER, CAUGHT, CAUGHT | {"call": "barrier"}),
    "a long operation": (Activity.OPTIMIZER, COMPUTES, {}),
    "a slower way after an OOM": (Activity.FORWARD, COMPUTES | CAUGHT, {}),
    "a long backward pass": (Activity.BACKWARD, COMPUTES | {"call": GRADIENT_SYNC}, {"collectives": 1}),
    "a search for kernels": (Activity.FORWARD, SPINS, SPINS),
    "a large collective": (Activity.COLLECTIVE, GATHERS, GATHERS),
    "a large collective after a handled OOM": (Activity.COLLECTIVE, GATHERS | CAUGHT, GATHERS),
    "a rank that the probe has lost": (Activity.UNSEEN, {}, {}),
}


def healthy(rng, ranks, base_seconds, odd_share=0.0):
    now = rng.uniform(1, 1500) * rng.choice([0.02, 1])
    stretches = [Stretch(now, 0, 0, Activity.OTHER)]
    growth = rng.uniform(1, 1.05)
    for steps in range(rng.randint(5, 30)):
        usual = base_seconds * growth**steps
        # A heavy tail, as far as the rules promise to bear it.
        now += min(usual * rng.paretovariate(1.2), max(58, 3 * usual))
        stretches.append(Stretch(now, steps, rng.randrange(ranks), Activity.FORWARD))
        if rng.random() < 0.08:
            works = rng.random() < 0.3
            now += rng.uniform(0, rng.choice([100, 14000 if works else 890]))
            activity = rng.choice([Activity.DATA, Activity.OTHER, Activity.COMPILE])
            stretches.append(Stretch(now, steps + 1, rng.randrange(ranks), activity, works))
        elif steps and rng.random() < odd_share:
            now += rng.uniform(0, 800)
            activity, leader, peers = rng.choice(list(ODD_PAUSES.values()))
            stretches.append(Stretch(now, steps + 1, rng.randrange(ranks), activity, leader=leader, peers=peers))
    return stretches


def watch(rng, stretches, ranks, *, lateness, until):
    """When the verdict comes, if it does."""
    ends = [stretch.end for stretch in stretches]
    rates = [rng.uniform(0.5, 2) for _ in range(ranks)]
    deadlines, roll_calls = Deadlines(DEFAULTS, ranks, 0), [(0, 0)]
    seen, seen_at, refresh_at = {}, [0.0] * ranks, [0.0] * ranks
    now = outage_until = 0.0
    while now < until:
        here = stretches[min(bisect.bisect(ends, now), len(ends) - 1)]
        now += (
            1
            if here.end == math.inf or here.end - now < 10
            else min(rng.uniform(1, 8) + (here.end - now) / 20, here.end - now)
        )
        if lateness and rng.random() < 1 / PASSES:
            outage_until = now + rng.uniform(0, 100)
        for rank in range(ranks):
            if now >= max(refresh_at[rank], outage_until):
                refresh_at[rank] = now + rng.uniform(0, lateness)
                seen_at[rank] = at = max(seen_at[rank], now - rng.uniform(0, lateness / 4))
                stretch = stretches[min(bisect.bisect(ends, at), len(ends) - 1)]
                leads, tick = stretch.rank == rank or not stretch.steps, int(at * rates[rank] * 2)
                seen[rank] = Heartbeat(
                    rank,
                    rank,
                    tick=tick,
                    roll_call=max(number for asked_at, number in roll_calls if asked_at <= at),
                    activity=stretch.activity if leads else Activity.BACKWARD,
                    call="" if leads else GRADIENT_SYNC,
                    started=stretch.steps > 0,
                    progress=stretch.steps,
                    steps=stretch.steps,
                    busy_ticks=tick if leads and stretch.works else 0,
                    oom_fresh=leads and stretch.oom,
                    oom_unanswered=leads and stretch.oom,
                )
                for name, value in (stretch.leader if leads else stretch.peers).items():
                    setattr(seen[rank], name, tick if value is RISING else value)
        verdict = deadlines.observe(now, list(seen.values()), readable=now >= outage_until)
        if verdict.hung:
            return now
        if verdict.roll_call > roll_calls[-1][1]:
            roll_calls.append((now, verdict.roll_call))
    return None


@pytest.mark.parametrize("seeds", cases([range(600), range(600, 2000)], always=[range(600)]))
def test_no_healthy_job_is_killed(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        ranks = rng.randint(1, 3)
        stretches = healthy(
            rng, ranks, base_seconds=math.exp(rng.uniform(math.log(0.05), math.log(200))), odd_share=0.1
        )
        lateness = rng.choice([0, 3, 60])
        assert watch(rng, stretches, ranks, lateness=lateness, until=stretches[-1].end) is None, f"seed {seed}"


def test_every_hung_job_gets_its_verdict_in_time():
    hangs = [(Activity.FORWARD, False, 60, 10), (Activity.OTHER, True, 10, 3), (Activity.DATA, False, 900, 0)]
    for seed in range(1000):
        rng = random.Random(seed)
        ranks, lateness = rng.randint(1, 3), rng.choice([0, 0, 3])
        stretches = healthy(rng, ranks, base_seconds=rng.uniform(0.05, 1))
        # Alone, a rank that idles after an OOM may be pausing.
        (activity, oom, floor, factor), began = rng.choices(hangs, [10, 10 * (ranks > 1), 1])[0], stretches[-1].end
        longest = max(b.end - a.end for a, b in itertools.pairwise(stretches) if b.activity is Activity.FORWARD)
        stretches.append(Stretch(math.inf, stretches[-1].steps + 1, rng.randrange(ranks), activity, oom=oom))
        # Late or unreadable files can only make the rules more patient: by the time that they hid.
        deadline = max(floor, factor * (longest + (60 if lateness else 1))) + (330 if lateness else 5)
        verdict_at = watch(rng, stretches, ranks, lateness=lateness, until=began + 100 * deadline)
        assert verdict_at is not None, f"seed {seed}"
        assert floor <= verdict_at - began <= deadline, f"seed {seed}"
