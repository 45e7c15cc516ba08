"""What `clusterrun run` reads of its job, and which earlier run it goes on with."""

from pathlib import Path

import pytest

from clusterrun.backends.errors import Refused
from clusterrun.backends.slurm.own_job import parse_job
from clusterrun.backends.slurm.task_layout import divided_among
from clusterrun.control.own_job.choosing import after_a_requeue, in_a_new_job
from clusterrun.control.own_job.memory import Start
from clusterrun.errors import BadInput
from clusterrun.records import events
from clusterrun.records.causes import Cause
from clusterrun.records.state import State
from clusterrun.runs.journal.status import RunStatus

LISTING = """JobId=7 JobName=a name with Requeue=0 in it
   JobState={state} Reason=None Dependency=(null)
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:01 TimeLimit={limit} TimeMin=N/A
   Partition=gpu AllocNode:Sid=login:1
   NumNodes=2 NumCPUs=8 NumTasks=2 CPUs/Task=4
     Nodes=n[1-2] CPU_IDs=0-3 Mem=4096 GRES={gres}
   WorkDir=/home/ada/my project
"""


def job(gres="", state="RUNNING", limit="1-00:00:00"):
    return parse_job(LISTING.format(gres=gres, state=state, limit=limit), {"SLURM_JOB_ID": "7"}, None)


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("", 0),
        ("gpu:4(IDX:0-3)", 4),
        ("gpu:a100:2(IDX:0,2),nvme:100", 2),
        ("nvme:100,gpu:v100:1(IDX:3)", 1),
        ("gpu:1g.10gb:2(IDX:0-1)", 2),
        ("gpu:2080:3(IDX:0-2)", 3),
        ("gpu:a100:1(IDX:0),gpu:v100:1(IDX:1)", 2),
        ("gpu(CNT:2)", 2),
        ("gpumem:10G", 0),
    ],
)
def test_the_gpus_of_a_node(gres, gpus):
    assert job(gres).gpus == {gpus}


def test_the_rest_of_the_job():
    found = job()
    assert (found.nodes, found.partition, found.workdir, found.can_requeue) == (2, "gpu", "/home/ada/my project", True)
    assert (found.time_limit, job(limit="UNLIMITED").time_limit) == ("1-00:00:00", None)
    with pytest.raises(Refused, match="job 7 is timeout"):  # as in a shell that has outlived its salloc
        job(state="TIMEOUT")


def test_ranks_share_the_cpus_that_the_job_got_for_fewer_tasks():
    env = {"SLURM_NTASKS": "2", "SLURM_TASKS_PER_NODE": "1(x2)", "SLURM_JOB_CPUS_PER_NODE": "12,8"}
    env |= {"SLURM_CPUS_PER_TASK": "8", "SLURM_TRES_PER_TASK": "cpu=8"}
    assert divided_among(1, env) == env
    assert divided_among(4, env)["SLURM_CPUS_PER_TASK"] == "2" and "SLURM_TRES_PER_TASK" not in divided_among(4, env)
    assert divided_among(9, env)["SLURM_OVERCOMMIT"] == "1"


def status(name, state, cause=None):
    run = RunStatus(Path(name), id=name, state=state)
    run.history.append(events.Finished(state, "", cause))
    return run


RUNS = {
    "done": status("done", State.COMPLETED),
    "live": status("live", State.RUNNING),
    "broken": status("broken", State.FAILED, Cause.ERROR),
    "timed out": status("timed out", State.FAILED, Cause.TIME_LIMIT),
}
REQUEUES = {  # the job's starts as (run, restarts, command), this start's command, and the run that it goes on with
    "the same line": ([("done", 0, "a"), ("live", 0, "b")], "b", "live"),
    "a line that had completed": ([("done", 0, "a"), ("live", 0, "b")], "a", "done"),
    "the second of two equal lines": ([("done", 0, "a"), ("live", 0, "a"), ("done", 1, "a")], "a", "live"),
    "the only line, with a date in it": ([("live", 0, "monday")], "tuesday", "live"),
    "a line that was not reached before": ([("done", 0, "a"), ("done", 1, "a")], "b", None),
    "its folder was deleted": ([("gone", 0, "a")], "a", None),
}


@pytest.mark.parametrize("case", REQUEUES)
def test_after_a_requeue(case):
    starts, command, expected = REQUEUES[case]
    choice = after_a_requeue([Start(*start, {}) for start in starts], RUNS, 1, command, {})
    assert choice.run is RUNS.get(expected)


def test_a_changed_line_among_several_is_not_guessed_at():
    with pytest.raises(BadInput, match="--run-dir"):
        after_a_requeue([Start("done", 0, "a", {}), Start("live", 0, "b", {})], RUNS, 1, "c", {})


def test_a_loop_over_seeds_that_skips_the_finished_ones_finds_the_right_run():
    starts = [Start("done", 0, "a", {"SEED": "1"}), Start("live", 0, "a", {"SEED": "2"})]
    assert after_a_requeue(starts, RUNS, 1, "a", {"SEED": "2"}).run is RUNS["live"]
    assert after_a_requeue([*starts, Start("live", 1, "a", {"SEED": "2"})], RUNS, 1, "a", {"SEED": "3"}).run is None
    assert after_a_requeue(starts[1:], RUNS, 1, "a", {"SEED": "3"}).changed_variables == ("SEED",)


@pytest.mark.parametrize("earlier", RUNS)
def test_a_new_job_takes_up_only_a_run_that_lost_its_allocation(earlier):
    choice = in_a_new_job([Start(earlier, 0, "a", {})], RUNS, {})
    assert (choice.run is not None) == (earlier == "timed out")


def test_another_seed_in_the_environment_is_another_experiment():
    choice = in_a_new_job([Start("timed out", 0, "a", {"SEED": "1"})], RUNS, {"SEED": "2"})
    assert choice.run is None and "another value of SEED" in choice.remark
