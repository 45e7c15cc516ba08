"""A site's `max_idle` where there are no steps to count, and the healthy jobs that look most like idle ones."""

import os
from pathlib import Path

import pytest

from tests.support.covering import cases
from tests.support.user import DONE, story
from tests.support.waiting import until

LIMIT = "used no processor, GPU or disk for 3s, which is the site's max_idle"
WRITES_SLOWLY = "for n in $(seq 8); do head -c 100000 /dev/zero > data; sleep 1; done"


@pytest.fixture(autouse=True)
def max_idle(own_home):
    Path(os.environ["CLUSTERRUN_CLUSTER"]).write_text("policy: {max_idle: 3s}\n")


def test_an_idle_program_that_the_probe_cannot_see_is_stopped_for_good(slurm, user):
    run = user.submit(command="while sleep 1; do :; done", resources={"nodes": 2, "gpus_per_node": 1})
    status = run.finish("failed")
    assert story(status) == [("hang", [], "stop")] and run.shows(LIMIT, "explain")
    assert (slurm.all_jobs(), slurm.job(1, "RestartCnt")) == (["1"], "0")


@pytest.mark.parametrize("key", cases(["setup", "stage", "before", "after"], always=["setup", "after"]))
def test_idle_lines_end_the_run(slurm, user, key):
    run = user.submit(command="true", resources={"nodes": 2}, **{key: ["(sleep 1000 &)", "sleep 1000 || true"]})
    assert f"`{key}` {LIMIT}" in run.finish("failed")["reason"]
    until(lambda: not slurm.queue())
    assert slurm.job(1, "RestartCnt") == "0"


@pytest.mark.long
def test_slow_work_may_take_longer_than_that_everywhere(slurm, user):
    one_waits_for_the_other = "if [ $SLURM_NODEID = 0 ]; then {}; touch {}; else until [ -e {} ]; do sleep 1; done; fi"
    run = user.submit(
        setup=[f"({WRITES_SLOWLY}) &", "wait", "srun --nodes=1 --ntasks=1 sleep 6"],
        stage=[one_waits_for_the_other.format(WRITES_SLOWLY, "staged", "staged")],
        command=one_waits_for_the_other.format("timeout 8 sh -c 'while :; do :; done'", "trained", "trained"),
        after=[WRITES_SLOWLY],
        resources={"nodes": 2},
    )
    assert story(run.finish("completed")) == [DONE]


def test_a_phase_that_fails_keeps_its_status_and_its_words(user):
    run = user.submit(local=True, command="true", before=["echo no such corpus; exit 3"])
    assert run.finish("failed")["reason"] == "a `before` line failed with status 3:\nno such corpus"
