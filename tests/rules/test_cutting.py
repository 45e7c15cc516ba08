"""When a shrink cuts batches, and who is asked to save a framework's fit."""

from dataclasses import replace

import pytest

from clusterrun.probe.stacks.activity import Activity
from clusterrun.records.attempt import Attempt, Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Action
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import Attachment, Observations, SeenBatches, Start
from clusterrun.rules.checks.start import judge_start
from clusterrun.rules.recovery import Policy, Situation, decide
from clusterrun.rules.saving import choose_rescuer, is_writing

UNSET = Batch(None, 1)
NO_PLACEHOLDER = {"passes_size": False}
MANUAL = {"obstacle": "the program uses manual optimization"}

DECISIONS = {  # the batch, the rules, what the integration says, the samples in a pass; the new batch or why not
    "no key, no placeholder": (UNSET, NO_PLACEHOLDER, {}, 16, Batch(None, 1, 2)),
    "again": (Batch(None, 1, 2), NO_PLACEHOLDER, {}, 8, Batch(None, 1, 4)),
    "before any batch was seen": (UNSET, NO_PLACEHOLDER, {}, 0, Batch(None, 1, 2)),
    "a size that nothing passes on": (Batch(16, 1), NO_PLACEHOLDER, {}, 16, Batch(16, 1, 2)),
    "a placeholder comes first": (Batch(16, 1), {"passes_accumulation": True}, {}, 16, Batch(8, 2)),
    "unless it has had no effect": (Batch(16, 1, 2), {"passes_accumulation": True}, {}, 8, Batch(16, 1, 4)),
    "single samples": (Batch(None, 1, 16), NO_PLACEHOLDER, {}, 1, "single samples"),
    "batch.min": (Batch(None, 1, 4), NO_PLACEHOLDER | {"least_size": 4}, {}, 4, "batch.min (4)"),
    "BatchNorm": (Batch(None, 1, 8), NO_PLACEHOLDER, {"least_samples": 2}, 2, "BatchNorm"),
    "unsafe": (UNSET, NO_PLACEHOLDER, MANUAL, 16, "manual optimization"),
    "unsafe, with placeholders": (Batch(16, 1), {"passes_accumulation": True}, MANUAL, 16, Batch(8, 2)),
}


def decision_after(cause, batch, rules, said, samples):
    seen = Observations(batches=SeenBatches(samples=samples), attachment=Attachment("Lightning", **said))
    return decide(Situation(Diagnosis(cause, ""), Outcome(steps=5, observed=seen), batch), Policy(**rules))


@pytest.mark.parametrize("case", DECISIONS)
def test_after_an_oom(case):
    *situation, expected = DECISIONS[case]
    decision = decision_after(Cause.OUT_OF_MEMORY, *situation)
    if isinstance(expected, Batch):
        assert decision.batch == expected
    else:
        assert decision.action is Action.STOP and expected in decision.reason


@pytest.mark.parametrize(
    ("said", "samples", "action"), [({}, 16, "shrink"), ({}, 1, "restart"), (MANUAL, 16, "restart")]
)
def test_an_unexplained_hang_never_stops_a_job_that_names_no_size(said, samples, action):
    assert decision_after(Cause.HANG, UNSET, NO_PLACEHOLDER, said, samples).action == action


def test_a_later_fit_that_begins_afresh_is_not_said_to_have_resumed_or_started_over():
    first = Attempt(1, None, UNSET, (), 0, outcome=Outcome(steps=20, observed=Observations(first_position=1)))
    seen = Observations(first_position=21, attachment=Attachment("Lightning", later_fit=True))
    assert judge_start(seen, None, [first]) == Start()


SAVED = Heartbeat(0, 0, activity=Activity.FORWARD, rescuable_position=8, saved_position=8)


def test_a_framework_is_asked_once_even_where_it_has_saved_that_step_itself():
    attached = replace(SAVED, attachment="{}")
    assert choose_rescuer([SAVED], ()) is None
    assert choose_rescuer([attached], ()) is attached
    assert choose_rescuer([attached, replace(attached, rank=1)], {0}) is None


def test_a_save_that_waits_for_a_hung_peer_does_not_hold_up_the_rescue():
    saving = replace(SAVED, attachment="{}", saving=True)
    assert is_writing(saving) and not is_writing(replace(saving, call="barrier"))
