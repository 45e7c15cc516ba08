"""Which W&B run a call of `wandb.init` goes on with, as a table."""

import argparse
from pathlib import Path

import pytest

from clusterrun.probe.restarts.wandb_calls import WandbRun, describe, run_to_continue, user_has_chosen


def call(*argv, name=None, **config):
    return describe({"name": name, "config": config}, argv)


def cut_short(run_id, described, attempt=1):
    return WandbRun(run_id, attempt, described)


def complete(run_id, described, attempt=1):
    return WandbRun(run_id, attempt, described, complete=True)


FOLDS = [complete("a", call(fold=0, batch=8)), cut_short("b", call(fold=1, batch=8))]
RULES = {  # the call, the earlier runs, and the one that it goes on with
    "the first attempt": (call(), [], None),
    "the same call": (call(lr=0.1), [cut_short("a", call(lr=0.1))], "a"),
    "a shrink, a checkpoint and a new time": (
        call("--resume", "4.pt", name="10:15", batch=4, seconds=100.0, began=1.7e9 + 0.5, lr=0.1),
        [cut_short("a", call(name="09:00", batch=8, seconds=200.0, began=1.6e9 + 0.5, lr=0.1))],
        "a",
    ),
    "a fold that was cut short": (call(fold=1, batch=4), FOLDS, "b"),
    "a fold that is made again": (call(fold=0, batch=8), FOLDS, "a"),
    "a fold that none has begun": (call(fold=2, batch=8), FOLDS, None),
    "the fold after a complete one": (call(fold=1, batch=8), FOLDS[:1], None),
    "seeds on the command line": (
        call("--fold", "2", "--seed", "1"),
        [cut_short("a", call("--fold", "1", "--seed", "2")), cut_short("b", call("--fold", "2", "--seed", "1"))],
        "b",
    ),
    "calls that look alike": (call(), [complete("a", call()), cut_short("b", call())], None),
    "of two alike, the later attempt's": (call(), [cut_short("a", call()), cut_short("b", call(), attempt=2)], "b"),
    "a search's next trial": (call(lr=0.03), [cut_short("a", call(lr=0.1))], None),
}


@pytest.mark.parametrize("rule", RULES)
def test_which_run_goes_on(rule):
    now, earlier, expected = RULES[rule]
    chosen = run_to_continue(now, earlier)
    assert (chosen and chosen.id) == expected


def test_a_person_may_change_the_learning_rate_with_resume():
    earlier = cut_short("a", call(lr=0.1))
    assert run_to_continue(call(lr=0.03), [earlier], resumed_after=1) == earlier


CHOICES = {  # the arguments, the environment, and whether the user has chosen
    "nothing": ({}, {}, False),
    "as Lightning calls it": ({"id": None, "resume": "allow", "anonymous": None}, {}, False),
    "offline, with empty variables": ({"mode": "offline"}, {"WANDB_RUN_ID": "", "WANDB_RESUME": ""}, False),
    "an id": ({"id": "mine"}, {}, True),
    "an id in the settings": ({"settings": {"run_id": "mine"}}, {}, True),
    "an id in the environment": ({}, {"WANDB_RUN_ID": "mine"}, True),
    "W&B's own resuming": ({"resume": "auto"}, {}, True),
    "no resuming": ({"resume": False}, {}, True),
    "no resuming, under Lightning": ({"resume": "allow"}, {"WANDB_RESUME": "never"}, True),
    "a fork": ({"fork_from": "a?_step=3"}, {}, True),
    "a sweep's agent": ({}, {"WANDB_SWEEP_ID": "s"}, True),
    "W&B turned off": ({}, {"WANDB_MODE": "disabled"}, True),
}


@pytest.mark.parametrize("case", CHOICES)
def test_a_users_choice_is_seen(case):
    arguments, env, expected = CHOICES[case]
    assert user_has_chosen(arguments, env) is expected


def test_any_configuration_is_described_and_none_of_it_shows():
    endless = {}
    endless["itself"] = endless
    config = argparse.Namespace(token="secret", data=Path("/data"), model=object(), nested=[endless, {1: 0.5}])
    described = describe({"config": config}, ["--key", "secret\udcff"])
    assert len(described.facts) == 5
    assert "secret" not in repr(described)
