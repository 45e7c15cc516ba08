"""Everything that SLURM, its admins and its users do to a job."""

import contextlib
import itertools
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from clusterrun.runs.journal.store import Journal
from tests.support.covering import cases
from tests.support.experiment import assert_same_experiment
from tests.support.user import DONE, Run, program, story
from tests.support.waiting import until

STEADY = {"command": program("beating"), "batch": {"size": 8}, "resources": {"nodes": 2}}
HANGS = {"command": program("beating", "--hang-at 3 --fits 4"), "batch": {"size": 8}, "watchdog": {"step_timeout": 1}}


def finish(slurm, run, state="completed"):
    """Let the program end, and check that no two attempts were ever alive together."""
    (run.user.folder / "finish").touch()
    status = run.finish(state)
    until(lambda: not slurm.queue())
    steps = run.path / "steps"
    attempts = [int(number) for number in steps.read_text().split()] if steps.exists() else []
    assert attempts == sorted(attempts)
    return status


def occupy_the_cluster(slurm, partition):
    return slurm.run("sbatch", "--parsable", "-N3", "--exclusive", "-p", partition, "-o/dev/null", "--wrap=sleep 999")


@pytest.mark.long
def test_the_time_limit_reached_twice(slurm, user):
    run = user.submit("resources.time=1", "recovery.max_retries=0", **STEADY)
    run.await_steps(attempt=3)
    status = finish(slurm, run)
    assert story(status) == [("time_limit", [], "restart"), ("time_limit", [], "restart"), DONE]
    assert (status["batch_size"], slurm.all_jobs(), slurm.job(1, "RestartCnt")) == (8, ["1"], "2")


@pytest.mark.long
def test_a_time_limit_cut_short_by_an_admin(slurm, user):
    run = user.submit("resources.time=1h", **STEADY)
    run.await_steps()
    slurm.run("scontrol", "update", "JobId=1", "TimeLimit=1")
    run.await_steps(attempt=2)
    assert story(finish(slurm, run)) == [("time_limit", [], "restart"), DONE]


def test_preemption_loses_nothing(slurm, user, undisturbed):
    run = user.submit(
        command=program("looped", "1:slow:0:3"),
        resources={"nodes": 2, "memory": "4G", "partition": "low"},
        batch={"size": 8},
        checkpoint={"every": "never"},
    )
    run.await_steps(3)
    urgent = occupy_the_cluster(slurm, "high")
    until(lambda: slurm.job(urgent, "State") == "RUNNING")
    assert run.status()["state"] == "pending"
    slurm.run("scancel", urgent)
    status = finish(slurm, run)
    assert story(status) == [("preempted", [], "restart"), DONE]
    assert status["attempts"][1]["resumed_step"] == status["attempts"][0]["last_step"] >= 3
    assert status["batch_size"] == 8
    assert_same_experiment(run, undisturbed)


@pytest.mark.parametrize("mode", ["REQUEUE", "CANCEL"])
def test_preemption_without_grace_of_a_program_that_exits_with_0(slurm, user, mode):
    slurm.run("scontrol", "update", "PartitionName=low", "GraceTime=0", f"PreemptMode={mode}")
    run = user.submit("resources.partition=low", **STEADY | {"command": f"trap 'exit 0' TERM; {STEADY['command']}"})
    run.await_steps()
    urgent = occupy_the_cluster(slurm, "high")
    until(lambda: slurm.job(urgent, "State") == "RUNNING")
    slurm.run("scancel", urgent)
    run.await_steps(attempt=2)
    assert story(finish(slurm, run)) == [("preempted", [], "restart"), DONE]


def test_an_admins_requeue(slurm, user):
    run = user.submit(**STEADY)
    run.await_steps()
    slurm.run("scontrol", "requeue", "1")
    run.await_steps(attempt=2)
    status = finish(slurm, run)
    assert story(status) == [("requeued", [], "restart"), DONE]
    assert (status["batch_size"], slurm.all_jobs()) == (8, ["1"])


@pytest.mark.parametrize(
    ("position", "is_cut_off"),
    [(0, False), (1, False), (0, True)],
    ids=["the supervisor's", "another", "the supervisor's, where SLURM can log nothing"],
)
def test_a_node_set_down(make_slurm, user, position, is_cut_off):
    slurm = make_slurm(EXTRA="ReturnToService=1")  # or the node is back within the second
    run = user.submit(**STEADY)
    run.await_steps()
    node = run.journal().attempts[0].nodes[position]
    if is_cut_off:
        slurm.stop(f"slurmd{node[-1]}")
    slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    run.await_steps(attempt=2)
    status = finish(slurm, run)
    assert [attempt["cause"] for attempt in status["attempts"]] == ["node_failure", None]
    assert node not in status["attempts"][1]["nodes"]
    assert status["excluded_nodes"] == [node]
    assert status["batch_size"] == 8


@pytest.mark.parametrize("frozen", [False, True], ids=["with their supervisor", "without it"])
def test_a_lost_node_whose_processes_run_on_is_fenced_off(slurm, user, frozen):
    run = user.submit("resources.nodes=1", **STEADY)
    run.await_steps()
    (node,), supervisor = run.journal().attempts[0].nodes, run.supervisor()
    cut_off = [supervisor, *supervisor.children()] * frozen  # srun too, which would hear of the failure and act
    with Journal(run.dir).locked():  # so that none is frozen with the lock in its hands
        for process in cut_off:
            process.suspend()
    slurm.stop(f"slurmd{node[-1]}")
    slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    run.await_steps(20, attempt=2)
    # Ended by order. Here all nodes are one machine, so the new worker's sweep would also have killed it.
    assert not frozen or [rank.exit_code for rank in run.ranks()] == [-signal.SIGTERM]
    for process in cut_off:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    assert [attempt["cause"] for attempt in finish(slurm, run)["attempts"]] == ["node_failure", None]


@pytest.mark.parametrize(
    ("nodes", "via"),
    cases(itertools.product([1, 3], ["auto", "requeue"]), always=[(1, "requeue"), (3, "auto")]),
)
def test_a_node_with_a_broken_gpu_is_excluded_unless_the_job_needs_it(slurm, user, nodes, via):
    broken = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1"
    command = f'if [ "$RANK$CLUSTERRUN_ATTEMPT" = 01 ]; then {broken}; fi; {program("beating", "--steps 40")}'
    run = user.submit(command=command, resources={"nodes": nodes}, batch={"size": 8}, recovery={"via": via})
    status = run.finish("completed")
    assert story(status) == [("hardware", [0], "exclude_node"), DONE]
    first, second = (attempt["nodes"] for attempt in status["attempts"])
    assert (first[0] in second, status["excluded_nodes"]) == ((False, first[:1]) if nodes == 1 else (True, []))


def test_a_job_over_its_memory_shrinks(slurm, user):
    code = (
        "import os, time; held = b'x' * (int(os.environ['CLUSTERRUN_BATCH_SIZE']) > 4) * 2**30; time.sleep(len(held))"
    )
    run = user.submit(command=["python", "-c", code], resources={"memory": "500M"}, batch={"size": 8})
    status = run.finish("completed")
    assert [(a["cause"], a["action"]) for a in status["attempts"]] == [("host_memory", "shrink"), (None, None)]


def test_suspend_and_resume(slurm, user):
    run = user.submit(**STEADY, watchdog={"step_timeout": "1.5s", "pause_timeout": "1.5s"})
    run.await_steps()
    supervisor = run.supervisor()
    slurm.run("scontrol", "suspend", "1")
    until(lambda: supervisor.status() == psutil.STATUS_STOPPED)
    time.sleep(6)  # the suspension itself
    assert run.status()["state"] == "running"
    slurm.run("scontrol", "resume", "1")
    run.await_steps(max(rank.steps for rank in run.ranks()) + 60)
    assert story(finish(slurm, run)) == [DONE]


@pytest.mark.parametrize("how", ["scancel", "clusterrun cancel"])
@pytest.mark.parametrize("when", ["pending", "running"])
def test_cancelling_is_final(slurm, user, when, how):
    blocker = occupy_the_cluster(slurm, "gpu") if when == "pending" else None
    run = user.submit(**STEADY)
    job_id = run.journal().job_id
    if blocker:
        until(lambda: run.status()["reason"] == "Resources")
    else:
        run.await_steps()
    slurm.run("scancel", job_id) if how == "scancel" else user.cli("cancel", run.path)
    until(lambda: job_id not in slurm.queue())
    if blocker:
        slurm.run("scancel", blocker)
    assert story(finish(slurm, run, "cancelled")) == ([] if blocker else [("cancelled", [], "stop")])
    assert (slurm.job(job_id, "State"), slurm.all_jobs()[-1]) == ("CANCELLED", job_id)


@pytest.mark.parametrize("via", cases(["auto", "requeue", "resubmit"], always=["requeue", "resubmit"]))
def test_scancel_in_the_middle_of_a_recovery(slurm, user, via):
    command = f"until [ -e go ]; do sleep 0.1; done; {HANGS['command']}"
    run = user.submit(**HANGS | {"command": command}, recovery={"via": via})
    until(run.ranks)
    with Journal(run.dir).locked():  # holds the supervisor up between its verdict and its remedy
        (user.folder / "go").touch()
        until(run.dir.attempt(1).snapshot.exists)
        slurm.run("scancel", "1")
        until(lambda: "CANCELLED" in run.dir.job_log("1").read_text())
    until(lambda: not slurm.queue())
    assert len(finish(slurm, run, "cancelled")["attempts"]) == 1
    assert (slurm.all_jobs(), slurm.job(1, "RestartCnt")) == (["1"], "0")


@pytest.mark.parametrize("training", [True, False], ids=["while it trains", "while it stages"])
def test_a_requeue_does_not_revive_a_job_whose_cancellation_went_unrecorded(slurm, user, training):
    run = user.submit(**STEADY, stage=[] if training else ["touch staging; until [ -e finish ]; do sleep 0.1; done"])
    run.await_steps() if training else until((user.folder / "staging").exists)
    with Journal(run.dir).locked():  # SIGKILL comes before the supervisor can journal anything
        slurm.run("scancel", "1")
        until(lambda: not slurm.queue())
    slurm.run("scontrol", "requeue", "1")
    (user.folder / "finish").touch()
    until(lambda: run.journal().state.final)
    assert story(finish(slurm, run, "cancelled")) == [("cancelled", [], "stop")] * training


def test_scancel_while_requeued_and_long_forgotten_with_no_accounting(make_slurm, user):
    slurm = make_slurm(MINJOBAGE="2", CRED_EXPIRE="60")
    assert subprocess.run(["sacct"], capture_output=True).returncode != 0
    run = user.submit(**HANGS, recovery={"via": "requeue"})
    until(lambda: run.journal().attempts and slurm.job(1, "State") == "PENDING")
    slurm.run("scancel", "1")
    until(lambda: not slurm.all_jobs())
    assert story(finish(slurm, run, "cancelled")) == [("hang", [0], "shrink")]


@pytest.mark.long
def test_the_controller_down_for_30_seconds(slurm, user):
    """One run is healthy throughout; the others hang during the outage, and need the controller to recover."""
    healthy = user.submit(**STEADY)
    hanging = HANGS | {"command": f"until [ -e outage ]; do sleep 0.1; done; {HANGS['command']}"}
    troubled = [user.submit(**hanging, recovery={"via": via}) for via in ("auto", "requeue", "resubmit")]
    healthy.await_steps()
    until(lambda: all(run.ranks() for run in troubled))
    slurm.stop("slurmctld")
    back_at = time.monotonic() + 30
    (user.folder / "outage").touch()
    assert healthy.status()["state"] == "running"
    time.sleep(max(0, back_at - time.monotonic()))  # the outage itself
    slurm.start("slurmctld")
    for run in troubled:
        run.await_steps(attempt=2)
    (user.folder / "finish").touch()
    assert story(finish(slurm, healthy)) == [DONE]
    assert [story(finish(slurm, run)) for run in troubled] == [[("hang", [0], "shrink"), DONE]] * 3
    assert len(slurm.all_jobs()) == 5


def test_a_killed_supervisor_comes_back_and_has_the_steps_saved(slurm, user, undisturbed):
    run = user.submit(
        command=program("looped", "1:slow:0:3"),
        resources={"nodes": 2, "memory": "4G"},
        batch={"size": 8},
        checkpoint={"every": "never"},
        stage=["echo >> staged"],
    )
    run.await_steps(3)
    run.supervisor().kill()
    status = finish(slurm, run)
    assert story(status) == [("killed", [], "restart"), DONE]
    assert status["attempts"][0]["summary"] == "its supervisor died"
    # The ranks train on while they are rescued, so the step that they make meanwhile may be redone.
    assert status["attempts"][1]["resumed_step"] >= max(3, status["attempts"][0]["last_step"] - 1)
    assert (slurm.all_jobs(), slurm.job(1, "RestartCnt"), slurm.job(1, "State")) == (["1"], "0", "COMPLETED")
    assert (user.folder / "staged").read_text() == "\n\n"
    assert_same_experiment(run, undisturbed)


def test_the_jobs_first_process_killed(slurm, user):
    run = user.submit(**STEADY)
    run.await_steps()
    run.supervisor().parent().kill()
    until(lambda: not slurm.queue())
    status = run.status()
    assert (status["state"], story(status)) == ("failed", [("killed", [], "stop")])
    assert "supervisor died" in status["reason"]
    user.cli("resume", run.path)
    run.await_steps(attempt=2)
    assert story(finish(slurm, run))[-1] == DONE


DIES_AROUND_SBATCH = """
import os, signal, sys
from clusterrun import api
from clusterrun.backends.slurm import sbatch

def dying(*arguments, real=sbatch.sbatch, **options):
    if sys.argv[1] == "after":
        real(*arguments, **options)
    os.kill(os.getpid(), signal.SIGKILL)

sbatch.sbatch = dying
api.submit("job.yaml", run_dir="run")
"""


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_crash_around_sbatch_leaves_no_orphan_and_no_twin(slurm, user, moment):
    blocker = occupy_the_cluster(slurm, "gpu")
    user.job_file(**STEADY)
    died = subprocess.run([sys.executable, "-c", DIES_AROUND_SBATCH, moment], cwd=user.folder)
    assert died.returncode == -signal.SIGKILL
    user.runs.append(run := Run(user, user.folder / "run"))
    assert run.status()["state"] == ("pending" if moment == "after" else "failed")
    user.cli("resume", run.path, expect=2 if moment == "after" else 0)
    slurm.run("scancel", blocker)
    assert story(finish(slurm, run)) == [DONE]
    assert slurm.all_jobs() == [blocker, run.journal().job_id]


def test_a_second_copy_of_the_job_does_nothing(slurm, user):
    run = user.submit(**STEADY)
    run.await_steps()
    slurm.run("sbatch", "--wait", run.dir.script)
    assert story(finish(slurm, run)) == [DONE]
    slurm.run("scontrol", "requeue", "1")
    until(lambda: slurm.job(1, "RestartCnt") == "1" and not slurm.queue())
    assert story(run.status()) == [DONE]


def test_a_run_on_another_cluster_is_not_taken_for_dead(slurm, user, tmp_path):
    run = user.submit(**STEADY)
    run.await_steps()
    (tmp_path / "other.conf").write_text("ClusterName=other\n")
    shown = user.cli("status", run.path, "--json", env={"SLURM_CONF": str(tmp_path / "other.conf")}).stdout
    assert "another cluster, mini" in shown
    assert story(finish(slurm, run)) == [DONE]


@pytest.mark.long
def test_a_healthy_run_and_its_watcher_leave_the_controller_alone(slurm, user):
    def calls():
        counts = re.findall(r"(REQUEST_\w+)\s+\(\s*\d+\) count:(\d+)", slurm.run("sdiag"))
        return {name: count for name, count in counts if name != "REQUEST_STATS_INFO"}

    run = user.submit(**STEADY)
    run.await_steps()
    watcher = subprocess.Popen([sys.executable, "-m", "clusterrun", "wait", run.path])
    try:
        run.await_steps(200)
        before = calls()
        run.await_steps(max(rank.steps for rank in run.ranks()) + 400)
        after = calls()
    finally:
        finish(slurm, run)
    assert watcher.wait() == 0
    assert "REQUEST_SUBMIT_BATCH_JOB" in before
    assert after == before
