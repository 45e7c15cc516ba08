"""The main story on real SLURM, on two nodes: a silent OOM, a smaller batch, and the same experiment."""

import json

import pytest

from tests.support.experiment import assert_same_experiment
from tests.support.user import DONE, program, story
from tests.support.waiting import until

TWO_NODES = {"nodes": 2, "memory": "4G", "time": "30m"}
HANGS_ONCE = {
    "command": program("beating", "--steps 6 --hang-at 3 --fits 4"),
    "batch": {"size": 8},
    "watchdog": {"step_timeout": "1s"},
}


@pytest.mark.parametrize(("via", "jobs", "restarts"), [("auto", 1, 0), ("requeue", 1, 1), ("resubmit", 2, 0)])
def test_a_silent_oom_is_recovered(slurm, user, undisturbed, via, jobs, restarts):
    run = user.submit(
        command=program("looped", "1:silent_oom:1:10"),
        resources=TWO_NODES,
        batch={"size": 8},
        checkpoint={"every": "never"},
        watchdog={"step_timeout": "3s"},
        recovery={"via": via},
    )
    status = run.finish("completed")
    first, second = status["attempts"]
    assert story(status) == [("out_of_memory", [1], "shrink"), DONE]
    assert (first["hung"], second["batch_size"], second["accumulation"], second["resumed_step"]) == (True, 4, 2, 9)
    assert len(set(first["nodes"])) == 2
    assert_same_experiment(run, undisturbed)

    until(lambda: not slurm.queue())
    assert slurm.all_jobs() == sorted({first["slurm_job_id"], second["slurm_job_id"]})
    assert len(slurm.all_jobs()) == jobs
    assert slurm.job(second["slurm_job_id"], "RestartCnt") == str(restarts)
    assert slurm.job(second["slurm_job_id"], "State") == "COMPLETED"


def test_where_requeueing_is_off_it_resubmits_with_the_first_environment(make_slurm, user):
    slurm = make_slurm(EXTRA="JobRequeue=0")
    setup = ["TRAIL=${TRAIL}x"]
    run = user.submit(**HANGS_ONCE, setup=setup, recovery={"via": "requeue"}, sbatch={"requeue": None})
    status = run.finish("completed")
    assert [attempt["slurm_job_id"] for attempt in status["attempts"]] == slurm.all_jobs() == ["1", "2"]
    assert json.loads(run.log(attempt=2).splitlines()[0])["TRAIL"] == "x"
    assert not run.dir.environment.exists()


def test_the_dry_run_is_the_script_that_slurm_gets(slurm, user, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "debug")
    job = {"command": program("beating"), "resources": {"partition": "gpu", "nodes": 2, "gpus_per_node": 2}}
    printed = user.cli("submit", user.job_file(**job), "--run-dir", "my run é", "--dry-run").stdout
    assert not (user.folder / "my run é").exists()
    run = user.submit("--run-dir", "my run é", **job)
    until(lambda: len(run.ranks()) == 4 and all(rank.started for rank in run.ranks()))
    assert slurm.run("scontrol", "write", "batch_script", "1", "-") == printed.strip()
    assert slurm.job(1, "Partition") == "gpu"
    env = json.loads(run.log(rank=3).splitlines()[0])
    assert (env["LOCAL_RANK"], env["GROUP_RANK"], env["WORLD_SIZE"]) == ("1", "1", "4")
    assert (env["MASTER_ADDR"], env["SLURMD_NODENAME"]) == tuple(run.journal().attempts[0].nodes)
    assert len(env["CUDA_VISIBLE_DEVICES"].split(",")) == 2
    assert len(list(run.dir.attempt(1).heartbeats.glob("node-*"))) == 2
    assert json.loads(user.cli("status", "1", "--json").stdout)["run_dir"] == str(run.path)
    (user.folder / "finish").touch()
    run.finish("completed")


def test_a_refusal_is_in_slurms_words_and_leaves_no_run(slurm, user):
    job = user.job_file(command="true", resources={"partition": "debug", "time": "2h"})
    before = sorted(user.folder.iterdir())
    assert user.cli("submit", job, expect=2).stderr.count("Requested time limit is invalid") == 1
    assert sorted(user.folder.iterdir()) == before
    assert json.loads(user.cli("status", "--json").stdout) == []


def test_a_wrong_job_file_submits_nothing(slurm, user):
    message = user.cli("submit", user.job_file(command="true", resources={"nodes": "two"}), expect=2).stderr
    assert all(word in message for word in ("job.yaml", "resources.nodes", "two"))
    assert slurm.all_jobs() == []


def test_a_refused_resume_leaves_the_run_as_it_was(slurm, user):
    run = user.submit(command="false", batch={"size": 8})
    before = run.finish("failed")
    script = run.dir.script.read_text()
    user.cli("resume", run.path, "resources.partition=nowhere", "batch.size=3", expect=2)
    assert run.status() == before
    assert run.dir.script.read_text() == script
    assert not run.dir.environment.exists()


def test_stage_runs_once_on_each_node_of_each_allocation(slurm, user):
    stage = ['echo "$SLURM_JOB_ID $SLURMD_NODENAME" >> staged']
    job = HANGS_ONCE | {"resources": {"nodes": 2, "tasks_per_node": 2}, "stage": stage}
    for via, allocations in (("auto", 1), ("resubmit", 2)):
        attempts = user.submit(**job, recovery={"via": via}).finish("completed")["attempts"]
        expected = {f"{attempt['slurm_job_id']} {node}" for attempt in attempts for node in attempt["nodes"]}
        assert sorted((user.folder / "staged").read_text().splitlines()) == sorted(expected)
        assert (len(attempts), len(expected)) == (2, 2 * allocations)
        (user.folder / "staged").unlink()


def test_a_failing_stage_line_stops_the_run(slurm, user):
    status = user.submit(command="true", stage=["cp /no/such/corpus .", "true"]).finish("failed")
    assert "/no/such/corpus" in status["reason"]
    assert status["attempts"] == []


def test_a_job_that_the_program_submits_outlives_the_run(slurm, user):
    evaluation = "touch began; until [ -e finish ]; do sleep 0.1; done"
    run = user.submit(command=f"sbatch --wrap '{evaluation}'; until [ -e began ]; do sleep 0.1; done")
    until(lambda: "1" not in slurm.queue())
    (user.folder / "finish").touch()
    run.finish("completed")
    until(lambda: not slurm.queue())
    assert slurm.job(2, "State") == "COMPLETED"
