"""The state machine by itself, and the places that must keep to it."""

import ast
import random
import re
from pathlib import Path

import pytest

import clusterrun
from clusterrun.records import events
from clusterrun.records.attempt import Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause, Remedy
from clusterrun.records.decisions import Complete, Restart, Route, Stop
from clusterrun.records.phase import PhaseName
from clusterrun.records.state import State
from clusterrun.rules.lifecycle import (
    TRANSITIONS,
    Claim,
    Life,
    LifeState,
    NotAllowed,
    advance,
    can_outlast,
    check,
    claim,
    end_run,
)
from clusterrun.runs.journal.encoding import decode, encode

PACKAGE = Path(clusterrun.__file__).parent
DOCS = Path(__file__).parents[2] / "docs"
BATCH, KILLED = Batch(8, 1), Diagnosis(Cause.KILLED, "killed")
EVENTS = {
    "submitting": events.Submitting(None),
    "submitted": events.Submitted("7"),
    "requeued": events.Requeued(),
    "allocated": events.Allocated("7", 0, 0),
    "reallocated": events.Allocated("7", 1, 0),
    "started": events.AttemptStarted(1, BATCH, ("n1",), ""),
    "diagnosed": events.Diagnosed(KILLED),
    "recovered": events.Recovered(),
    "relaunch": events.AttemptEnded(1, KILLED, Outcome(), Restart("", (Route.RELAUNCH,))),
    "leave": events.AttemptEnded(1, KILLED, Outcome(), Restart("", (Route.REQUEUE,))),
    "stop": events.AttemptEnded(1, KILLED, Outcome(), Stop("")),
    "complete": events.AttemptEnded(1, None, Outcome(), Complete()),
    "trained": events.AttemptEnded(1, None, Outcome(), Complete(), after_follows=True),
    "before": events.PhaseEnded(PhaseName.BEFORE, 1.0),
    "finished": events.Finished(State.COMPLETED, ""),
    "cancel": events.CancelRequested(),
    "cancelled": events.Finished(State.CANCELLED, ""),
    "resumed": events.Resumed((), BATCH, 0, False),
    "note": events.Note("a"),
}


def life_after(names):
    life = Life()
    for name in names.split():
        check(life, EVENTS[name])
        life = advance(life, EVENTS[name])
    return life


def test_no_order_of_allowed_events_opens_two_attempts_or_revives_a_run():
    reached = set()
    for seed in range(300):
        chance, life, open_attempts = random.Random(seed), Life(), 0
        for _ in range(80):
            # An ending in every few events would never let a run get far.
            rare = "cancel", "cancelled", "stop"
            name = chance.choices(list(EVENTS), [0.2 if each in rare else 1 for each in EVENTS])[0]
            event = end_run(life, KILLED) if name == "cancelled" else EVENTS[name]
            try:
                check(life, event)
            except NotAllowed:
                assert name != "cancelled" or life.is_over, "a live run can always be ended"
                continue
            after = advance(life, event)
            open_attempts += isinstance(event, events.AttemptStarted)
            open_attempts -= isinstance(event, events.AttemptEnded) and life.in_attempt
            assert open_attempts == after.in_attempt, seed
            assert not life.is_over or after.state is life.state or name == "resumed", seed
            assert not life.cancel_requested or after.attempts == life.attempts, seed
            assert not life.trained or after.attempts == life.attempts, seed
            assert after.state is not LifeState.COMPLETED or after.trained, seed
            life = after
            reached.add(life.state)
    assert reached == set(LifeState)


CLAIMS = {  # the journal, the job id and restart count of a supervisor that starts, and what it may do
    "the run's job": ("submitting submitted", "7", 0, Claim.TAKE),
    "a copy of its script": ("submitting submitted", "8", 0, Claim.NONE),
    "a job whose id never reached the journal": ("submitting", "7", 0, Claim.ADOPT),
    "a restarted supervisor": ("submitting submitted allocated started", "7", 0, Claim.RETURN),
    "the job, requeued": ("submitting submitted allocated started", "7", 1, Claim.TAKE),
    "an allocation that has been replaced": ("submitting submitted allocated reallocated", "7", 0, Claim.NONE),
    "a job that SLURM starts again after the end": (
        "submitting submitted allocated started complete",
        "7",
        1,
        Claim.NONE,
    ),
    "the job from before a resume": ("submitting submitted cancelled resumed submitting", "7", 0, Claim.NONE),
}


@pytest.mark.parametrize("rule", CLAIMS)
def test_who_may_supervise(rule):
    names, job_id, restarts, expected = CLAIMS[rule]
    assert claim(life_after(names), job_id, restarts) is expected


def test_a_run_that_was_asked_to_cancel_ends_as_cancelled_whatever_else_ends_it():
    life = life_after("submitting submitted allocated started cancel")
    assert advance(life, end_run(life, KILLED)).state is LifeState.CANCELLED


def test_a_run_that_its_own_script_starts_too_late_gets_one_more_allocation():
    too_late = Diagnosis(Cause.TIME_LIMIT, "")
    first = life_after("submitting submitted allocated")
    assert can_outlast(first, too_late, in_own_job=True) and not can_outlast(first, too_late)
    assert not can_outlast(life_after("submitting submitted allocated requeued reallocated"), too_late, in_own_job=True)


def test_nothing_but_the_state_machine_makes_an_ending():
    def makes_one(node):
        return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Finished", "AttemptEnded"))

    makers = [path for path in PACKAGE.rglob("*.py") if any(map(makes_one, ast.walk(ast.parse(path.read_text()))))]
    assert makers == [PACKAGE / "rules/lifecycle.py"]


@pytest.mark.parametrize("name", EVENTS)
def test_an_event_comes_back_as_it_was_written(name):
    assert decode(encode(EVENTS[name])) == EVENTS[name]


def test_the_manual_draws_every_state_and_no_move_that_is_not_allowed():
    arrows = set(re.findall(r"^ *([A-Z]+) --> ([A-Z]+)", (DOCS / "architecture.md").read_text(), re.MULTILINE))
    allowed = {(source.name, target.name) for sources, target in TRANSITIONS.values() for source in sources}
    assert arrows <= allowed
    assert {name for arrow in arrows for name in arrow} == {state.name for state in LifeState}


@pytest.mark.parametrize("cause", Cause)
def test_each_cause_is_complete_and_in_the_manual(cause):
    traits = cause.traits
    assert bool(traits.why_stop) == (traits.remedy is Remedy.STOP)
    assert traits.advice or traits.routine
    assert re.search(rf"^\|[^|]*`{cause}`", (DOCS / "recovery.md").read_text(), re.MULTILINE)
