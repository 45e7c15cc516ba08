import json

import pytest

import clusterrun
from clusterrun.control.sweeps import combinations, parse_axes
from tests.cli.stage import stepper
from tests.support.waiting import until

AXES = {
    "values stay text": (["vars.lr=1e-3,0.10"], [("vars.lr=1e-3",), ("vars.lr=0.10",)]),
    "the last key varies fastest": (
        ["a=1,2", "b=x,y"],
        [("a=1", "b=x"), ("a=1", "b=y"), ("a=2", "b=x"), ("a=2", "b=y")],
    ),
    "a comma can be escaped": ([r"a=1\,2,3"], [("a=1,2",), ("a=3",)]),
    "a list is one value": (["a=[1,2],[3]"], [("a=[1,2]",), ("a=[3]",)]),
}
MISTAKES = {
    "is not KEY=VALUE": ["vars.lr"],
    "lacks a value": ["vars.lr=1,,2"],
    "names a twice": ["a=1", "a=2"],
    "notify can't be swept": ["notify.url=a,b"],
    "125 combinations, and the cap is 100": [f"{key}=1,2,3,4,5" for key in "abc"],
}


@pytest.mark.parametrize("case", AXES)
def test_combinations(case):
    options, expected = AXES[case]
    assert combinations(parse_axes(options)) == expected


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistaken_sweep(message):
    with pytest.raises(clusterrun.BadInput, match=message):
        combinations(parse_axes(MISTAKES[message]))


def test_each_combination_runs_and_one_failure_fails_the_wait(user):
    job = user.job_file(command="echo {lr} > {run_dir}/lr; [ {lr} != 0 ]", vars={"lr": 1}, recovery={"max_retries": 0})
    done = user.cli(
        "submit", job, "--local", "--sweep", "vars.lr=1e-3,0", "--run-dir", "grid", "--wait", "--json", expect=1
    )
    runs = json.loads(done.stdout)
    assert [(run["overrides"], run["state"]) for run in runs] == [
        (["vars.lr=1e-3"], "completed"),
        (["vars.lr=0"], "failed"),
    ]
    assert [(user.folder / "grid" / name / "lr").read_text() for name in ("01", "02")] == ["1e-3\n", "0\n"]
    sweep = runs[0]["sweep"]
    assert [run["id"] for run in runs] == [f"{sweep}-01", f"{sweep}-02"]
    assert "vars.lr=1e-3" in user.cli("status", sweep[:-1]).stdout
    assert json.loads(user.cli("status", f"{sweep}-01", "--json").stdout)["state"] == "completed"
    assert len(json.loads(user.cli("status", "grid", "--json").stdout)) == 2
    assert "matches 2 runs" in user.cli("explain", sweep, expect=2).stderr


def test_a_sweep_is_cancelled_as_a_group_and_nothing_else_is(user, slurm):
    other = user.submit(command="true", sbatch={"hold": True})
    job = user.job_file(command=stepper("--until", "never"))
    with pytest.warns(UserWarning, match="removes the directive"):
        runs = clusterrun.sweep(job, {"sbatch.hold": ["null", "true"], "env.SEED": [1]})
    until(lambda: clusterrun.status(runs[0]).step)
    assert "Cancelling 2 runs" in user.cli("cancel", runs[0].sweep).stdout
    assert [run.state for run in clusterrun.statuses(runs)] == ["cancelled", "cancelled"]
    until(lambda: slurm.queue() == [other.journal().job_id])
    assert "2 cancelled" in user.cli("cancel", runs[0].sweep).stdout


def test_a_mistake_in_the_last_combination_starts_none(user):
    done = user.cli("submit", user.job_file(command="true"), "--local", "--sweep", "batch.size=4,many", expect=2)
    assert "batch.size is 'many'" in done.stderr
    assert clusterrun.statuses() == []


def test_a_refusal_halfway_says_what_goes_on(user, slurm):
    job = user.job_file(command="true", sbatch={"hold": True})
    done = user.cli("submit", job, "--sweep", "resources.partition=null,nowhere", expect=2)
    (started,) = clusterrun.statuses()
    assert f"The 1 of 2 runs before it go on. To end them: clusterrun cancel {started.sweep}" in done.stderr
    user.cli("cancel", started.sweep)
    assert clusterrun.status(started).state == "cancelled"


def test_a_dry_run_prints_every_script_and_warns_of_shared_checkpoints(user):
    job = user.job_file(command="train {lr}", vars={"lr": 1}, resume={"glob": "exp/*.pt"})
    done = user.cli("submit", job, "--sweep", "vars.lr=1,2", "--dry-run")
    assert done.stdout.count("#!/bin/bash") == 2
    assert done.stderr.count("share resume.glob") == 1
    apart = user.cli("submit", job, "resume.glob=exp/{lr}/*.pt", "--sweep", "vars.lr=1,2", "--dry-run")
    assert "share resume.glob" not in apart.stderr
