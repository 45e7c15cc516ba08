"""`before`, `after` and `submit --after` on real SLURM, where a run may span several jobs."""

import pytest

from tests.support.user import DONE, program, story
from tests.support.waiting import until

HANGS_ONCE = {
    "command": "until test -e go; do sleep 0.1; done; " + program("beating", "--hang-at 3 --fits 4"),
    "batch": {"size": 8},
    "watchdog": {"step_timeout": "1s"},
}


def made(user):
    return (user.folder / "made").read_text().splitlines()


def test_the_phases_run_once_on_the_first_node_with_all_its_cpus_and_gpus(slurm, user):
    (user.folder / "go").touch()
    where = "$SLURMD_NODENAME $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES"
    run = user.submit(
        **HANGS_ONCE,
        resources={"nodes": 2, "gpus_per_node": 2, "cpus_per_task": 2},
        recovery={"via": "resubmit"},
        before=[f'echo "before {where}" >> made'],
        after=[f'echo "after {where}" >> made', "srun sh -c 'echo a step of its own' | sort -u >> made"],
    )
    run.await_steps(attempt=2)
    (user.folder / "finish").touch()
    first, second = (attempt["nodes"][0] for attempt in run.finish("completed")["attempts"])
    assert made(user) == [f"before {first} 4 0,1", f"after {second} 4 0,1", "a step of its own"]


def test_a_requeue_during_after_repeats_only_that(slurm, user):
    line = 'echo after >> made; test -n "$SLURM_RESTART_COUNT" || sleep 1000'
    run = user.submit(command="echo training >> made", after=[line])
    until(lambda: run.journal().open_phase and "after" in made(user))
    slurm.run("scontrol", "requeue", "1")
    assert story(run.finish("completed")) == [DONE]
    assert made(user) == ["training", "after", "after"]


@pytest.mark.long
def test_a_before_that_outlasts_the_time_limit_is_not_tried_for_ever(slurm, user):
    run = user.submit(command="true", before=["sleep 1000"], resources={"time": "1m"})
    assert "`before` did not end within the allocation's time limit" in run.finish("failed")["reason"]
    assert slurm.job(1, "RestartCnt") == "0"


def test_a_run_waits_through_the_resubmissions_of_another_and_holds_no_node(slurm, user):
    first = user.submit(**HANGS_ONCE, recovery={"via": "resubmit"}, after=["echo first >> made"])
    second = user.submit("--after", first.status()["id"], setup=["echo second >> made"], command="true")
    (user.folder / "go").touch()
    first.await_steps(attempt=2)
    until(lambda: len(second.journal().job_ids) == 2)
    until(lambda: slurm.job(second.journal().job_id, "Reason") == "Dependency")
    waiting = second.status()
    assert (waiting["state"], waiting["reason"]) == ("pending", f"waiting for {first.status()['id']}")

    (user.folder / "finish").touch()
    second.finish("completed")
    assert made(user) == ["first", "second"]


def test_a_chain_ends_with_the_reason_when_its_first_run_fails_and_nobody_looks(slurm, user):
    first = user.submit(command="until test -e go; do sleep 0.1; done; false")
    second = user.submit("--after", first.path, command="touch made")
    third = user.submit("--after", second.path, command="touch made")
    (user.folder / "go").touch()
    until(lambda: not slurm.queue())

    assert f"{first.journal().id}, failed" in second.journal().reason
    assert f"{second.journal().id}, failed" in third.journal().reason
    assert not (user.folder / "made").exists()
