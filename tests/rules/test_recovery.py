"""From a diagnosis to a decision."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusterrun.records.attempt import Attempt, Diagnosis, Outcome
from clusterrun.records.batch import Batch
from clusterrun.records.causes import Cause
from clusterrun.records.decisions import Action, Route
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.records.observations import Start
from clusterrun.rules.progress import measure
from clusterrun.rules.recovery import Policy, Situation, decide, shrink
from clusterrun.watchdog.allocation_watch import stop_margin

SHRINKS = {  # the batch, the rules, whether the program accumulates, and the new batch or why there is none
    "an even batch halves": (Batch(32, 1), {}, True, Batch(16, 2)),
    "an odd batch keeps its product": (Batch(15, 1), {}, True, Batch(5, 3)),
    "accumulation offers more divisors": (Batch(7, 3), {}, True, Batch(3, 7)),
    "the minimum itself is allowed": (Batch(8, 4), {"least_size": 4}, True, Batch(4, 8)),
    "nothing goes below it": (Batch(4, 8), {"least_size": 4}, True, "below batch.min (4)"),
    "nor below one": (Batch(1, 8), {}, True, "below batch.min (1)"),
    "a prime above the minimum": (Batch(13, 1), {"least_size": 2}, True, "divides 13"),
    "a global batch stays a multiple of the ranks": (Batch(24, 1), {"size_multiple": 8}, True, Batch(8, 3)),
    "or stops": (Batch(8, 1), {"size_multiple": 8}, True, "multiple of 8"),
    "without accumulation the size alone halves": (Batch(15, 2), {}, False, Batch(7, 2)),
    "unless that is forbidden": (Batch(16, 1), {"allow_effective_change": False}, False, "allow_effective_change"),
    "no size, no shrink": (Batch(None, 1), {}, True, "batch.size"),
}


@pytest.mark.parametrize("rule", SHRINKS)
def test_shrink(rule):
    batch, rules, accumulates, expected = SHRINKS[rule]
    decision = shrink(batch, Policy(**rules), accumulates=accumulates)
    if isinstance(expected, Batch):
        assert (decision.action, decision.batch) == (Action.SHRINK, expected)
    else:
        assert decision.action is Action.STOP
        assert expected in decision.reason


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 300), st.integers(1, 12), st.integers(1, 9), st.integers(1, 4))
def test_a_shrink_is_the_largest_size_that_the_contract_allows(size, accumulation, least, ranks):
    allowed = [n for n in range(least, size) if 2 * n <= size and size * accumulation % n == 0 and n % ranks == 0]
    batch = shrink(Batch(size, accumulation), Policy(least_size=least, size_multiple=ranks), accumulates=True).batch
    assert batch == (Batch(max(allowed), size * accumulation // max(allowed)) if allowed else None)


def play(*failures, serves=True, **rules):
    """The decisions for a run whose attempts end with these causes; a `+` marks one that got further."""
    batch, attempts = Batch(64, 1), []
    for number, failure in enumerate(failures, start=1):
        diagnosis = Diagnosis(Cause(failure.strip("+")), "", culprit_nodes=("n1",))
        outcome = Outcome(steps=5, further=failure.endswith("+"), accumulates=True)
        decision = decide(Situation(diagnosis, outcome, batch, tuple(attempts), serves), Policy(**rules))
        attempts.append(Attempt(number, None, batch, (), 0, diagnosis=diagnosis, outcome=outcome, decision=decision))
        batch = decision.batch or batch
    return [attempt.decision for attempt in attempts]


REMEDIES = {
    "shrink": "out_of_memory host_memory shared_memory hang",
    "restart": "data_stall network killed preempted requeued time_limit",
    "exclude_node": "hardware node_failure",
    "stop": "error rank_mismatch storage cancelled bad_checkpoint diverged",
}


@pytest.mark.parametrize("cause", Cause)
def test_each_cause_has_its_remedy(cause):
    (decision,) = play(f"{cause}+")
    assert cause.value in REMEDIES[decision.action.value].split()
    assert (decision.batch is not None) == (decision.action is Action.SHRINK)


RUNS = {  # the attempts' causes, the rules, and the actions
    "retries are bounded": ("killed+ killed killed killed", {}, "restart restart restart stop"),
    "progress renews them": ("killed+ killed killed+ killed killed", {"max_retries": 2}, "restart " * 4 + "stop"),
    "so does a shrink": ("killed+ out_of_memory killed killed", {"max_retries": 1}, "restart shrink restart stop"),
    "no retries at all": ("killed+", {"max_retries": 0}, "stop"),
    "a run that advances outlives any time limit": ("time_limit+ " * 9, {"max_retries": 0}, "restart " * 9),
    "one that doesn't, stops": ("time_limit+ time_limit", {"max_retries": 1}, "restart stop"),
    "preemption costs no retries": ("preempted " * 6 + "killed", {"max_retries": 1}, "restart " * 7),
    "max_attempts bounds everything": ("preempted+ " * 3, {"max_attempts": 3}, "restart restart stop"),
    "unrelated hangs don't ratchet the batch": ("hang+ " * 5, {}, "shrink" + " restart" * 4),
    "one that comes back does, where no OOM would show": ("hang+ hang+ hang hang", {}, "shrink restart shrink shrink"),
    "confirmed OOMs always shrink": ("hang+ out_of_memory+ out_of_memory+", {}, "shrink " * 3),
    "on_hang: restart": ("hang+", {"on_hang": "restart"}, "restart"),
    "via: none": ("out_of_memory+", {"via": "none"}, "stop"),
}


@pytest.mark.parametrize("rule", RUNS)
def test_a_run(rule):
    failures, rules, actions = RUNS[rule]
    assert [decision.action.value for decision in play(*failures.split(), **rules)] == actions.split()


def test_falling_back_does_not_walk_through_every_checkpoint():
    damaged = Diagnosis(Cause.BAD_CHECKPOINT, "")
    earlier = [Attempt(1, None, Batch(8, 1), (), 0, diagnosis=damaged)]
    situations = [Situation(damaged, Outcome(), Batch(8, 1), earlier * n, True, "a.pt", True) for n in range(3)]
    assert [decide(situation, Policy()).action.value for situation in situations] == ["restart", "restart", "stop"]


def test_a_hang_before_the_first_step_never_shrinks():
    situation = Situation(Diagnosis(Cause.HANG, ""), Outcome(steps=0, accumulates=True), Batch(8, 1))
    assert decide(situation, Policy()).action is Action.RESTART


ROUTES = {  # the causes, the rules, and the last decision's routes
    "auto stays in the allocation": ("out_of_memory+", {}, "relaunch"),
    "unless it has no time left": ("out_of_memory+", {"serves": False}, "requeue resubmit"),
    "or a second hang got no further": ("hang+ hang", {}, "requeue resubmit"),
    "a suspect node needs a new job": ("hardware", {}, "resubmit requeue"),
    "requeue falls back to a new job": ("killed", {"via": "requeue"}, "requeue resubmit"),
    "a site forbids a route": ("time_limit+", {"serves": False, "routes": [Route.RESUBMIT]}, "resubmit"),
    "a laptop has no queue": ("hardware", {"via": "requeue", "routes": [Route.RELAUNCH]}, "relaunch"),
    "no way left": ("time_limit+", {"serves": False, "routes": [Route.RELAUNCH]}, ""),
}


@pytest.mark.parametrize("rule", ROUTES)
def test_route(rule):
    failures, rules, routes = ROUTES[rule]
    assert list(play(*failures.split(), **rules)[-1].routes) == routes.split()


def test_processes_that_will_not_die_rule_out_a_relaunch():
    situation = Situation(Diagnosis(Cause.KILLED, ""), Outcome(survivors=1), Batch(8, 1))
    assert Route.RELAUNCH not in decide(situation, Policy()).routes


def test_the_margin_scales_with_a_short_time_limit():
    assert stop_margin(24 * 3600, save_seconds=120) == 150
    assert stop_margin(60, save_seconds=120) == 15


RESUMED = Start(False, "last.pt")
FURTHER = {  # after an attempt of 100 steps that reached step 100: the rank, its start, the glob's news, the answer
    "a higher step": ({"steps": 2, "position": 101}, Start(), None, True),
    "the same step again": ({"steps": 500, "position": 100}, Start(), None, False),
    "a new checkpoint": ({"steps": 5}, Start(), True, True),
    "no new checkpoint": ({"steps": 500}, Start(), False, False),
    "it resumed and saved": ({"steps": 50, "loads": 1, "saves": 1}, RESUMED, None, True),
    "it loaded something else and saved": ({"steps": 50, "loads": 1, "saves": 1}, Start(), None, False),
    "it saves, but always starts afresh": ({"steps": 103, "saves": 9}, Start(), None, False),
    "clearly more steps": ({"steps": 150}, Start(), None, True),
    "it started over, and wrote its checkpoints again": ({"steps": 90, "saves": 9}, Start(True), True, False),
    "it started over, and passed the old mark": ({"steps": 120, "saves": 9}, Start(True), True, True),
}


def measured(fields, start, new_checkpoint):
    before = Outcome(steps=100, position=100, seconds=6, lost_seconds=2)
    earlier = [Attempt(1, None, Batch(8, 1), (), 0, outcome=before)]
    times = {"seconds": 9, "startup_seconds": 1, "unsaved_seconds": 2}
    ranks = [Heartbeat(0, 0, pid=1, **fields)]
    return measure(ranks, earlier, Cause.TIME_LIMIT, start=start, new_checkpoint=new_checkpoint, **times)


@pytest.mark.parametrize("rule", FURTHER)
def test_further(rule):
    *situation, expected = FURTHER[rule]
    assert measured(*situation).further == expected


def test_work_that_is_done_again_after_a_start_from_nothing_is_lost_time():
    assert measured({"steps": 120}, RESUMED, None).lost_seconds == 1 + 2
    assert measured({"steps": 120}, Start(True), None).lost_seconds == 1 + 2 + (6 - 2)


@pytest.mark.parametrize(
    ("size", "accumulation", "loop", "ending"),
    [
        (True, True, False, "to keep the effective batch"),
        (False, False, True, "to keep the effective batch"),
        (True, False, False, "the effective batch changes from 8 to 4"),
        (False, True, False, "provided that the program reads CLUSTERRUN_BATCH_SIZE"),
        (False, False, False, "provided that the program reads CLUSTERRUN_BATCH_SIZE and CLUSTERRUN_ACCUMULATION"),
    ],
)
def test_a_shrink_claims_only_what_is_known_to_reach_the_program(size, accumulation, loop, ending):
    situation = Situation(Diagnosis(Cause.OUT_OF_MEMORY, ""), Outcome(accumulates=loop), Batch(8, 1))
    assert decide(situation, Policy(passes_size=size, passes_accumulation=accumulation)).reason.endswith(ending)
