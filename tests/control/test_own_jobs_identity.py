"""Which job a user's script is. One that another job submitted has that job's variables wherever SLURM sets none."""

import pytest

from clusterrun.backends.slurm.own_job import id_of_job, parse_job, with_own_identity
from clusterrun.backends.slurm.task_layout import tasks_on_nodes
from clusterrun.control.own_job.planning import plan_inside, read_job
from clusterrun.errors import BadInput

LISTING = """JobId=9 {array}JobName=train ArrayJobId=1
   JobState=RUNNING Requeue=1 Restarts={restarts} BatchFlag=1
   NumNodes=1
"""
OF_AN_ARRAY = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}


@pytest.mark.parametrize(("array", "job_id"), [("", "9"), ("ArrayJobId=7 ArrayTaskId=2 ", "7_2")])
def test_it_is_a_task_of_an_array_only_if_slurm_says_so(array, job_id):
    own = parse_job(LISTING.format(array=array, restarts=0), OF_AN_ARRAY, None)
    env = with_own_identity(OF_AN_ARRAY, own)
    assert own.id == id_of_job(env) == job_id
    assert own.array_index == env["SLURM_ARRAY_TASK_ID"] == "2"  # the program may take its seed from that


@pytest.mark.parametrize(("restarts", "variable"), [(0, None), (1, "1")])
def test_its_restarts_are_its_own(restarts, variable):
    env = {"SLURM_JOB_ID": "9", "SLURM_RESTART_COUNT": "3"}
    own = parse_job(LISTING.format(array="", restarts=restarts), env, None)
    assert (own.restarts, with_own_identity(env, own).get("SLURM_RESTART_COUNT")) == (restarts, variable)


@pytest.mark.parametrize(
    ("variables", "tasks"),
    [
        ({"SLURM_NTASKS": "1"}, []),
        ({"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1"}, []),
        ({"SLURM_NTASKS": "32"}, [16, 16]),
        ({"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "16"}, [16, 16]),
    ],
)
def test_its_cpus_are_not_taken_for_tasks(variables, tasks):
    assert tasks_on_nodes({"SLURM_TASKS_PER_NODE": "16(x2)"} | variables) == tasks


def test_a_heterogeneous_job_is_refused():
    own = parse_job(LISTING.format(array="HetJobId=9 HetJobOffset=0 ", restarts=0), {"SLURM_JOB_ID": "9"}, None)
    with pytest.raises(BadInput, match="heterogeneous"):
        plan_inside(own, read_job(None, [], ["true"]))
