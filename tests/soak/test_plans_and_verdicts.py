"""The soak draws what it says, and fails a run that breaks a promise. Its runs are too long for this suite."""

import math
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.soak import faults, oddities
from benchmarks.soak.judging import Occurrence, Seen, judge
from benchmarks.soak.plan import FRAMEWORKS, Incident, Plan, Training
from clusterrun.records import events
from clusterrun.records.attempt import Attempt, Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.observations import Observations
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus


@pytest.mark.parametrize("program", ["loop", *FRAMEWORKS])
def test_each_program_meets_every_kind_that_it_can(program):
    plans = [*faults.runs_with_faults(0, 200), *oddities.healthy_runs(0, 200)]
    met = {each.kind for plan in plans if plan.training.program == program for each in plan.faults + plan.oddities}
    assert met == {*faults.KINDS, *(name for name, kind in oddities.KINDS.items() if program in kind.programs)}


def test_a_seed_and_a_name_decide_a_run():
    assert sum(len(plan.faults) for plan in faults.runs_with_faults(0, 200)) == 200
    assert list(faults.runs_with_faults(0, 20)) == list(faults.runs_with_faults(0, 200))[:2]
    assert list(oddities.healthy_runs(0, 30)) == list(oddities.healthy_runs(0, 200))[:30]
    assert list(faults.runs_with_faults(0, 20)) != list(faults.runs_with_faults(1, 20))
    assert list(oddities.healthy_runs(0, 30)) != list(oddities.healthy_runs(1, 30))


def ended(*diagnoses, caught_ooms=0, history=()):
    outcome = Outcome(observed=Observations(caught_ooms=caught_ooms))
    attempts = [
        Attempt(number, None, Batch(None, 1), (), 0.0, ended_at=1.0, diagnosis=diagnosis, outcome=outcome)
        for number, diagnosis in enumerate([*diagnoses, None], start=1)
    ]
    return RunStatus(Path("run"), state=State.COMPLETED, attempts=attempts, history=list(history))


TRAINING = Training("loop", 2, 4)
FAULTY = Plan("faulty", TRAINING, {}, faults=(Incident("SIGKILL", (1,), 2, "forward"),))
HEALTHY = Plan("healthy", TRAINING, {}, oddities=(Incident("OOM, retried", (1,), 2, "forward"),))
KILLED = Diagnosis(Cause.KILLED, "", culprit_ranks=(1,))
AS_PROMISED = {"faulty": ended(KILLED), "healthy": ended(caught_ooms=1)}
BROKEN = {
    "put down to hang": (FAULTY, {"status": ended(replace(KILLED, cause=Cause.HANG))}),
    "blamed on ranks [0]": (FAULTY, {"status": ended(replace(KILLED, culprit_ranks=(0,)))}),
    "attempt 2 had no fault": (FAULTY, {"status": ended(KILLED, KILLED)}),
    "did not come": (FAULTY, {"occurrences": []}),
    "the run is": (FAULTY, {"weights": None}),
    "differ by 1.0e-06": (FAULTY, {"weights": [1.0, 2.000001]}),
    "the weights differ": (FAULTY, {"weights": [1.0, math.nan]}),
    "is left": (FAULTY, {"leftovers": ["process 7 is left"]}),
    "attempt 1 had no fault": (HEALTHY, {"status": ended(KILLED, caught_ooms=1)}),
    "has note: Slow.": (HEALTHY, {"status": ended(caught_ooms=1, history=[events.Note("Slow.")])}),
    "the views warn": (HEALTHY, {"status": replace(ended(caught_ooms=1), unseen=True)}),
    "2 caught OOMs": (HEALTHY, {"status": ended(caught_ooms=2)}),
}


@pytest.mark.parametrize("problem", BROKEN)
def test_a_broken_promise_fails_the_run(problem):
    plan, changes = BROKEN[problem]
    seen = Seen(AS_PROMISED[plan.name], [Occurrence(0, rank=1, pid=7, attempt=1, step=2)], weights=[1.0, 2.0])
    good, bad = judge(plan, seen, [1.0, 2.0]), judge(plan, replace(seen, **changes), [1.0, 2.0])
    assert (len(good.passed), good.problems) == (1, [])
    assert not bad.passed and problem in "\n".join(bad.problems)
