"""A run's life where SLURM, the node or the folder fails it."""

import itertools
import json
import shutil

import pytest

from tests.support.covering import cases
from tests.support.user import DONE, program, story
from tests.support.waiting import until

STEADY = {"command": program("beating"), "batch": {"size": 8}}


def cancel_on_a_cut_off_node(slurm, run):
    """With its slurmd down, the node gets no signal and logs no line. Returns the daemon's name."""
    run.await_steps()
    daemon = f"slurmd{run.journal().attempts[0].nodes[0][-1]}"
    slurm.stop(daemon)
    slurm.run("scancel", "1")
    until(lambda: slurm.job(1, "State") == "COMPLETING")
    return daemon


def programs_of(run):
    return [process for process in run.processes() if "beating.py" in " ".join(process.cmdline())]


@pytest.mark.parametrize("via", cases(["auto", "requeue", "resubmit"], always=["requeue"]))
def test_a_cancellation_that_never_reached_the_node_is_not_undone_by_a_recovery(slurm, user, via):
    run = user.submit(**STEADY, recovery={"via": via})
    daemon = cancel_on_a_cut_off_node(slurm, run)
    programs_of(run)[0].kill()
    until(lambda: run.journal().attempts[0].diagnosis)
    slurm.start(daemon)
    assert story(run.finish("cancelled")) == [("cancelled", [], "stop")]
    until(lambda: not slurm.queue())
    assert (slurm.all_jobs(), slurm.job(1, "RestartCnt")) == (["1"], "0")


@pytest.mark.long
def test_a_run_that_was_found_cancelled_stays_so_and_its_program_ends(slurm, user):
    run = user.submit(**STEADY)
    cancel_on_a_cut_off_node(slurm, run)
    until(lambda: run.status()["state"] == "cancelled")  # once SLURM has given the node up
    events = len(run.journal().events)
    until(lambda: not run.processes())
    assert story(run.finish("cancelled")) == [("cancelled", [], "stop")]
    assert len(run.journal().events) == events


@pytest.mark.long
def test_the_time_limit_is_asked_for_again_if_the_controller_was_down_at_the_start(slurm, user):
    # SLURM's commands take about 40 s to give up, which would leave a job of one minute no time to start.
    run = user.submit(**STEADY, resources={"time": "2m"}, setup=["touch began; until [ -e go ]; do sleep 0.1; done"])
    until((user.folder / "began").exists)
    slurm.stop("slurmctld")
    (user.folder / "go").touch()
    until(run.dir.node_check_log.exists)  # by now the question has gone unanswered
    slurm.start("slurmctld")
    until(lambda: run.journal().attempts)
    until(lambda: run.journal().attempts[0].ended_at)
    assert run.journal().attempts[0].diagnosis.summary == "the allocation's time limit is near"
    (user.folder / "finish").touch()
    run.finish("completed")


@pytest.mark.parametrize(
    ("how", "where"),
    cases(
        itertools.product(["deleted", "moved"], ["SLURM", "local"]), always=[("deleted", "SLURM"), ("moved", "local")]
    ),
)
def test_a_run_that_has_lost_its_folder_is_listed_and_can_be_cancelled(slurm, user, how, where):
    local = where == "local"
    program_without_files = "import time, clusterrun\nwhile True: clusterrun.beat(); time.sleep(0.05)"
    run = user.submit(local=local, command=["python", "-c", program_without_files])
    run.await_steps()
    run_id, processes = run.journal().id, run.processes()
    with run.dir.job_log(None if local else "1").open() as log:
        run.path.rename(elsewhere := user.folder / "elsewhere")
        if how == "deleted":
            shutil.rmtree(elsewhere)
        else:
            assert json.loads(user.cli("status", elsewhere, "--json").stdout)["state"] == "running"

        (listed,) = json.loads(user.cli("status", "--json").stdout)
        assert (listed["id"], listed["state"]) == (run_id, "running")
        for view in ("status",), ("status", run_id), ("explain", run_id):
            assert "lost its folder" in " ".join(user.cli(*view).stdout.split())
        assert "lost its folder" in user.cli("wait", run_id, expect=2).stderr

        assert f"{run_id} was cancelled" in user.cli("cancel", run_id).stdout
        until(lambda: not any(process.is_running() and process.status() != "zombie" for process in processes))
        until(lambda: not slurm.queue())
        assert "Traceback" not in log.read()
    assert json.loads(user.cli("status", "--json").stdout) == []
    assert not run.path.exists()


@pytest.mark.parametrize("local", [False, True], ids=["on SLURM", "on this machine"])
def test_a_job_in_setup_is_shown_so_and_is_cancelled_at_once(slurm, user, local):
    run = user.submit(local=local, **STEADY, setup=["touch began; sleep 1000"])
    until((user.folder / "began").exists)
    status = run.status()
    assert (status["state"], status["reason"]) == ("running", "in setup")
    for view in ("status",), ("status", run.path), ("explain", run.path):
        assert user.cli(*view).stdout.count("in setup") == 1
    user.cli("cancel", run.path)
    assert run.finish("cancelled")["attempts"] == []


def test_a_setup_that_takes_slurms_commands_away(slurm, user):
    command = program("beating", "--steps 6 --hang-at 3 --fits 4")
    setup = ["PATH=/nowhere", "unset SLURM_CONF"]
    job = STEADY | {"command": command, "setup": setup, "stage": ["true"], "watchdog": {"step_timeout": 1}}
    run = user.submit(**job, recovery={"via": "resubmit"})
    assert story(run.finish("completed")) == [("hang", [0], "shrink"), DONE]
    assert json.loads(run.log().splitlines()[0])["PATH"].startswith("/nowhere:")
