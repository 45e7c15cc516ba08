"""The rules for a stall, with time as an argument."""

import math
from dataclasses import replace

import pytest

from clusterrun.probe.measurements import Unfinished
from clusterrun.probe.stacks.activity import DEVICE_SYNC, GRADIENT_SYNC, Activity
from clusterrun.records.heartbeat import Heartbeat
from clusterrun.rules.stalls.deadlines import Deadlines, Timeouts

DEFAULTS = Timeouts(step=None, pause=900, startup=1800, busy=14400)
WAITING = {"activity": Activity.BACKWARD, "call": GRADIENT_SYNC}
BARRIER = {"activity": Activity.COLLECTIVE, "call": "barrier"}
FORWARD = {"activity": Activity.FORWARD}
IDLE = {"activity": Activity.OTHER}
OOM = {"ooms": 1, "oom_fresh": True, "oom_unanswered": True}


def verdict_after(*states, timeouts=DEFAULTS, silent=(), step_seconds=0.5, until=30_000):
    """Seconds from the last step to the verdict. A state's `rising` counter goes up in every heartbeat."""
    deadlines = Deadlines(timeouts, len(states), 0)
    now, tick, roll_call = 0, 0, 0
    for steps in range(1, 4):
        for _ in range(max(1, int(step_seconds))):
            now, tick = now + 1, tick + 1
            ranks = [Heartbeat(n, n, tick=tick, started=True, progress=steps, **FORWARD) for n in range(len(states))]
            assert not deadlines.observe(now, ranks).hung
    began = now + 1
    while now - began < until:
        now, tick = now + max(1, (now - began) // 200), tick + 1
        for n, state in enumerate(states):
            if n not in silent or now == began:
                fields = {
                    state["rising"] if k == "rising" else k: tick if k == "rising" else v for k, v in state.items()
                }
                ranks[n] = replace(ranks[n], tick=tick, roll_call=roll_call, progress=4, **fields)
        verdict = deadlines.observe(now, list(ranks))
        roll_call = verdict.roll_call or roll_call
        if verdict.hung:
            return now - began
    return math.inf


IN_THE_HANDLER = OOM | {"oom": "OutOfMemoryError", "handling": "OutOfMemoryError"}
COMPUTING = {"rising": "computing_ticks"}
SPINNING = COMPUTING | {"call": DEVICE_SYNC, "gpu_spins": True}
GATHERING = {"activity": Activity.COLLECTIVE, "call": "all_gather", "collectives_after_step": True}
VALIDATING = FORWARD | {"last_batch_aside": True}
UNSEEN = {"activity": Activity.UNSEEN, "started": False}
RULES = {  # the ranks, and the deadline
    "an OOM swallowed in validation": ([BARRIER | {"phase": "saving"}, FORWARD | IN_THE_HANDLER | {"phase": "v"}], 10),
    "one that a validation has dealt with": ([BARRIER | {"phase": "v"}, IDLE | OOM | {"phase": "v"}], 900),
    "a peer that is at work meanwhile": ([IDLE | {"phase": "v"}, IDLE | IN_THE_HANDLER | {"phase": "v"}], 900),
    "all ranks wait": ([WAITING, WAITING], 60),
    "frozen in a forward pass": ([WAITING, FORWARD], 60),
    "a wait that the first pass had too": ([WAITING, FORWARD | {"first_pass_ms": 68_000}], 680),
    "which earns no more than a pause": ([WAITING, FORWARD | {"first_pass_ms": 500_000}], 900),
    "a logger that wakes now and then is no work in a step": ([WAITING, FORWARD | {"rising": "busy_ticks"}], 60),
    "a long operation, or a polling loop": ([WAITING, FORWARD | COMPUTING], 900),
    "also one that follows an OOM": ([WAITING, FORWARD | COMPUTING | OOM], 900),
    "a long backward pass on every rank": ([WAITING | COMPUTING] * 2, 900),
    "but not on a rank that is ahead": ([WAITING | COMPUTING | {"collectives": 2}, WAITING | {"collectives": 1}], 60),
    "a search for kernels on every GPU": ([FORWARD | SPINNING] * 2, 900),
    "but not with a collective unfinished": ([FORWARD | SPINNING | {"unfinished": Unfinished.SOME}] * 2, 60),
    "nor after an OOM": ([FORWARD | SPINNING, FORWARD | SPINNING | OOM], 10),
    "spinning in a collective is no work": ([BARRIER | {"rising": "busy_ticks"}] * 2, 60),
    "nor is spinning for the step's own gradients": ([IDLE | SPINNING] * 2, 60),
    "a large collective between steps": ([GATHERING] * 2, 900),
    "the same on GPUs": ([IDLE | SPINNING | {"collectives_after_step": True}] * 2, 900),
    "even after an OOM": ([GATHERING, GATHERING | OOM], 900),
    "but not for a rank that skipped a step": ([GATHERING | {"backwards_begun": 1}, GATHERING | OOM], 10),
    "new stacks inside a step are work": ([WAITING, FORWARD | {"rising": "new_stacks"}], 14400),
    "so is a busy compiler": ([WAITING, FORWARD | {"rising": "compiler_ticks"}], 14400),
    "a slow loader's peers share its deadline": ([WAITING, {"activity": Activity.DATA}], 900),
    "validation": ([BARRIER, FORWARD | {"rising": "passes"}], 14400),
    "a wait inside validation's forward pass": ([BARRIER, VALIDATING], 900),
    "one long call there, as a beam search": ([BARRIER, VALIDATING | {"rising": "busy_ticks"}], 14400),
    "but not in the handler of an OOM": ([BARRIER, VALIDATING | IN_THE_HANDLER], 10),
    "scoring on the CPU": ([BARRIER, IDLE | {"rising": "busy_ticks"}], 14400),
    "the most patient rank decides": ([FORWARD, IDLE], 900),
    "before the first step": ([FORWARD | {"started": False}] * 2, 1800),
    "an OOM shortens the deadline": ([WAITING, IDLE | OOM], 10),
    "also where the rank went on to a barrier": ([WAITING, BARRIER | OOM], 10),
    "also before the first step": ([WAITING | {"started": False}, IDLE | OOM | {"started": False}], 10),
    "and alone, in its handler": ([IDLE | IN_THE_HANDLER], 10),
    "but not once a lone rank has left it": ([IDLE | OOM], 900),
    "nor one that was caught in validation": ([WAITING, IDLE | OOM | {"oom_outside_training": True}], 900),
    "nor one that every rank met": ([BARRIER | OOM, IDLE | OOM], 900),
    "but not a peer's pause": ([{"activity": Activity.DATA}, WAITING | OOM], 900),
    "nor a pause after other work": ([BARRIER, IDLE | OOM | {"oom_unanswered": False}], 900),
    "a rank that skipped a batch is never level again": ([WAITING, BARRIER | {"ooms": 1}], 10),
    "an OOM that all ranks survived is forgotten": ([WAITING | {"ooms": 1}, BARRIER | {"ooms": 1}], 60),
    "one stopped rank": ([WAITING, {"activity": Activity.STOPPED}], 60),
    "all ranks stopped is a suspension": ([{"activity": Activity.STOPPED}] * 2, 14400),
    "a rank that has exited is not waited for": ([WAITING, {"activity": Activity.EXITED}], 60),
    "a phase may outlast busy_timeout": ([BARRIER, IDLE | {"phase": "p", "phase_timeout": 20000}], 20000),
    "work doesn't extend a phase": ([BARRIER, IDLE | {"phase": "p", "phase_timeout": 30, "rising": "passes"}], 30),
    "a phase covers its collectives": ([BARRIER | {"phase": "p", "phase_timeout": 2000}] * 2, 2000),
    "an unseen program is never killed": ([IDLE, UNSEEN], math.inf),
    "unless its peers wait for it": ([WAITING, UNSEEN], 900),
    "as at the start": ([BARRIER | {"call": "init_process_group", "started": False}, UNSEEN], 1800),
    "and then its work counts": ([WAITING, UNSEEN | {"rising": "busy_ticks"}], 14400),
}


@pytest.mark.parametrize("rule", RULES)
def test_deadline(rule):
    states, deadline = RULES[rule]
    assert deadline <= verdict_after(*states) <= deadline * 1.02 + 3


def test_a_job_that_sets_its_step_timeout_is_held_to_it_unless_data_is_seen_to_move():
    timeouts = replace(DEFAULTS, step=20)
    assert verdict_after(WAITING, FORWARD | COMPUTING, timeouts=timeouts) <= 23
    assert verdict_after(GATHERING, GATHERING, timeouts=timeouts) <= 23
    assert verdict_after(GATHERING, GATHERING | {"rising": "transfer_ticks"}, timeouts=timeouts) >= 900


def test_the_defaults_act_within_15_s_of_an_oom_and_75_s_of_an_unexplained_hang():
    assert verdict_after(WAITING, IDLE | OOM, step_seconds=1) <= 15
    assert verdict_after(WAITING, FORWARD, step_seconds=1) <= 75


def test_slow_steps_earn_a_longer_deadline():
    assert 480 <= verdict_after(WAITING, FORWARD, step_seconds=50) <= 520
    assert 140 <= verdict_after(WAITING, IDLE | OOM, step_seconds=50) <= 160


def test_a_long_pause_teaches_nothing_about_steps():
    deadlines = Deadlines(DEFAULTS, 2, 0)
    for now in range(700):
        pausing = 10 < now < 690
        common = {"tick": now, "started": True, "progress": 10 if pausing else now}
        deadlines.observe(
            now, [Heartbeat(0, 0, **common, **WAITING), Heartbeat(1, 1, **common, **(IDLE if pausing else FORWARD))]
        )
    assert deadlines.longest_step <= 1


def test_a_site_caps_what_a_program_declares():
    capped = replace(DEFAULTS, longest_idle=100)
    assert 100 <= verdict_after(IDLE | {"phase": "p", "phase_timeout": 5000}, timeouts=capped) <= 103


def test_a_silent_node_gets_longer_than_any_cache_and_silence_everywhere_means_unknown():
    assert 960 <= verdict_after(WAITING, WAITING, silent=[1]) <= 980
    assert verdict_after(WAITING, WAITING, silent=[0, 1]) == math.inf


@pytest.mark.parametrize(("outage", "asks_again"), [(1, False), (60, True)])
def test_while_a_heartbeat_is_unreadable_there_is_no_verdict_and_old_answers_do_not_count(outage, asks_again):
    deadlines = Deadlines(DEFAULTS, 1, 0)
    stuck = Heartbeat(0, 0, started=True, **FORWARD)
    deadlines.observe(0, [stuck])
    answer = replace(stuck, roll_call=deadlines.observe(100, [stuck]).roll_call)
    assert not any(deadlines.observe(101 + second, [answer], readable=False).hung for second in range(outage))
    after = deadlines.observe(101 + outage, [answer])
    assert after.hung is not asks_again
    assert deadlines.observe(102 + outage, [replace(stuck, roll_call=after.roll_call)]).hung


@pytest.mark.parametrize(("every", "lasting"), [(3, 1), (60, 1), (300, 30)])
def test_a_lost_node_is_judged_on_a_flaky_mount_but_failed_reads_are_not_its_silence(every, lasting):
    deadlines = Deadlines(DEFAULTS, 2, 0)
    lost = Heartbeat(1, 1, started=True, **WAITING)
    roll_call = 0
    for now in range(5000):
        waiting = Heartbeat(0, 0, tick=now, roll_call=roll_call, started=True, **WAITING)
        verdict = deadlines.observe(now, [waiting, lost], readable=now % every >= lasting)
        roll_call = verdict.roll_call
        if verdict.hung:
            break
    readable_share = 1 - lasting / every
    assert verdict.silent_tasks == {1}
    assert now == pytest.approx(60 + 900 / readable_share, abs=100)
