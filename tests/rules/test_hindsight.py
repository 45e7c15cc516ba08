"""Remedies that learn from the attempts before."""

from dataclasses import replace

import pytest

from clusterrun.records.attempt import Attempt, Diagnosis, Outcome, Shortage, Stage
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import MemoryGrowth, Observations
from clusterrun.rules.memory_growth import MemoryWatch
from clusterrun.rules.recovery import Policy, Situation, decide

GIB = 2**30
WITH_TORCH = Observations(ranks=2)


def failure(cause="out_of_memory", *, steps=50, to=None, further=True, grew="", torch=True, stage=None, **shortage):
    """`to` is the step that it reached over the whole run."""
    diagnosis = Diagnosis(Cause(cause), "", culprit_nodes=("n",), stage=stage, shortage=Shortage(**shortage))
    growth = (MemoryGrowth(0, grew, 5, GIB, steps, 9 * GIB),) if grew else ()
    observed = WITH_TORCH if torch else Observations()
    return diagnosis, Outcome(steps, to or steps, further=further, accumulates=True, observed=observed, growth=growth)


def again(*arguments, **keywords):
    return failure(*arguments, further=False, **keywords)


def play(failures, least=4):
    batch, attempts = Batch(32, 1), []
    for number, (diagnosis, outcome) in enumerate(failures, start=1):
        decision = decide(Situation(diagnosis, outcome, batch, tuple(attempts)), Policy(least_size=least))
        attempts.append(Attempt(number, None, batch, (), 0, diagnosis=diagnosis, outcome=outcome, decision=decision))
        batch = decision.batch or batch
    return attempts


def told(attempts):
    """Each action, with the size that the run has after it."""
    return ", ".join(f"{each.action} {(each.decision.batch or each.batch).size}" for each in attempts)


BEFORE = {"steps": 0, "stage": Stage.BEFORE_DATA}
VALIDATION = {"stage": Stage.VALIDATION}
RUNS = {
    "a long batch that needs two shrinks": ([failure(), again()], "shrink 16, shrink 8"),
    "long batches at the end of a sorted epoch": (
        [failure(grew="gpu"), failure(steps=52, grew="gpu"), failure(steps=54, grew="gpu")],
        "shrink 16, shrink 8, shrink 4",
    ),
    "unrelated long batches": ([failure(), failure(steps=400, to=450)], "shrink 16, shrink 8"),
    "as many steps from a later start": (
        [failure("host_memory", to=step) for step in (50, 100, 150)],
        "shrink 16, restart 32, restart 32",
    ),
    "on a GPU that takes a third time": (
        [failure(to=step) for step in (50, 100, 150, 200)],
        "shrink 16, shrink 8, restart 32, restart 32",
    ),
    "a long batch after a leak": (
        [failure(grew="gpu"), failure(to=100, grew="gpu"), failure(steps=4, to=104)],
        "shrink 16, restart 32, shrink 16",
    ),
    "the host's memory grew": ([failure("host_memory", grew="children")], "restart 32"),
    "which says nothing of the GPU's": ([failure(grew="children")], "shrink 16"),
    "a leak that outruns the checkpoints": (
        [failure("host_memory", grew="process"), *[again("host_memory", grew="process")] * 2],
        "restart 32, shrink 16, stop 32",
    ),
    "before any batch": ([again(**BEFORE)] * 3, "restart 32, shrink 16, stop 32"),
    "memory that is set aside by the batch size": (
        [again(**BEFORE, asked_bytes=size) for size in (32, 32, 16)],
        "restart 32, shrink 16, shrink 8",
    ),
    "validation's batch stays": ([failure(**VALIDATION, validation_batch="64")] * 2, "shrink 16, stop 32"),
    "validation's batch follows": (
        [failure(**VALIDATION, validation_batch=size) for size in ("32", "16")],
        "shrink 16, shrink 8",
    ),
    "validation's batch is not seen": ([failure(**VALIDATION)] * 2, "shrink 16, shrink 8"),
    "a sample that can never fit": (
        [again(asked_bytes=size * 30 * GIB, total_bytes=80 * GIB) for size in (32, 16, 8)],
        "shrink 16, shrink 8, stop 32",
    ),
    "one that may": (
        [again(asked_bytes=size * 15 * GIB, total_bytes=80 * GIB) for size in (32, 16, 8)],
        "shrink 16, shrink 8, shrink 4",
    ),
    "a guess that didn't help": (
        [failure("hang"), again("hang"), again("hang")],
        "shrink 16, restart 32, restart 32",
    ),
    "also with another fault between": (
        [failure("hang"), failure("killed", to=99), failure("hang", to=200)],
        "shrink 16, restart 16, restart 32",
    ),
    "a guess that held for far longer stays": (
        [failure("hang"), failure("hang", steps=5000, to=5050)],
        "shrink 16, restart 16",
    ),
    "a shrink for a real OOM stays": (
        [failure("hang"), failure(steps=9, to=59), failure("hang", to=200)],
        "shrink 16, shrink 8, restart 8",
    ),
    "where no OOM could have been seen, the guess goes on to the floor": (
        [failure("hang", torch=False), *[again("hang", torch=False)] * 3],
        "shrink 16, shrink 8, shrink 4, stop 32",
    ),
    "one hang at the floor": (
        [failure(), again(), again(), failure("hang", to=900)],
        "shrink 16, shrink 8, shrink 4, restart 4",
    ),
    "a hang after the loop": ([failure("hang", stage=Stage.AFTER_TRAINING)], "restart 32"),
}


@pytest.mark.parametrize("rule", RUNS)
def test_a_run(rule):
    failures, expected = RUNS[rule]
    assert told(play(failures)) == expected


def test_the_step_and_the_samples_are_named_from_the_second_failure_on():
    first, second = play([failure(samples=(1, 2, 3, 4)), again(samples=(3, 4))])
    assert not first.decision.advice
    assert "Step 51 has run out of memory at batch 32 x 1 and 16 x 2" in second.decision.advice
    assert "samples 3, 4 of" in second.decision.advice


def test_a_fault_that_follows_the_job_gives_the_nodes_back():
    def on(node, line):
        diagnosis, outcome = again("hardware", steps=0)
        return replace(diagnosis, culprit_nodes=(node,), evidence=(f"rank 0: {line}",)), outcome

    last = play([on(node, "No CUDA GPUs are available") for node in "abc"])[-1].decision
    assert (last.action, last.readmit) == ("stop", ("a", "b"))
    assert play([on("a", "ECC"), on("b", "ECC"), on("c", "GPU is lost")])[-1].decision.exclude == ("c",)


CURVES = {  # GiB after each share of the attempt, and whether that is a leak
    "steady growth": (lambda share: 2 + 6 * share, True),
    "the same, with workers that come and go": (lambda share: (2 + 6 * share) * (int(100 * share) % 7 > 0), True),
    "flat": (lambda share: 8, False),
    "a cache that fills in the first epoch": (lambda share: min(8, 2 + 20 * share), False),
    "one jump at the end": (lambda share: 2 + 6 * (share > 0.9), False),
    "a slight drift": (lambda share: 8 + 0.2 * share, False),
}


@pytest.mark.parametrize("curve", CURVES)
def test_growth(curve):
    gibibytes, is_a_leak = CURVES[curve]
    watch = MemoryWatch()
    for step in range(1, 5001):
        held = int(GIB * gibibytes(step / 5000))
        watch.observe([Heartbeat(3, 3, measured_at_step=step, own_bytes=GIB, children_bytes=held)])
    assert [(each.rank, each.holder) for each in watch.growth()] == [(3, "children")] * is_a_leak
