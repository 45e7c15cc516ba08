"""Recovery's bounds, and the life of a run, on this machine."""

import json
import signal
import subprocess

import pytest

from tests.support.user import DONE, program, story
from tests.support.waiting import until

QUICK = {"step_timeout": "1s"}
HANG = ("hang", [0], "shrink")


def environment(run, attempt=1, rank=0):
    return json.loads(
        until(lambda: run.log(attempt, rank).partition("\n")[1] and run.log(attempt, rank)).split("\n")[0]
    )


def batches(status):
    return [(attempt["batch_size"], attempt["accumulation"]) for attempt in status["attempts"]]


def test_the_batch_shrinks_until_it_fits(user):
    command = program("beating", "--steps 6 --hang-at 3 --fits 3")
    status = user.submit(local=True, command=command, batch={"size": 12}, watchdog=QUICK).finish("completed")
    assert story(status) == [HANG, HANG, DONE]
    assert batches(status) == [(12, 1), (6, 2), (3, 4)]
    assert not status["effective_batch_changed"]


def test_it_stops_at_the_smallest_batch_and_can_be_resumed(user):
    command = program("beating", "--steps 6 --hang-at 3 --fits 2")
    run = user.submit(local=True, command=command, batch={"size": 8, "min": 4}, watchdog=QUICK)
    status = run.finish("failed")
    assert story(status) == [HANG, ("hang", [0], "stop")]
    assert "batch.min" in status["reason"]
    user.cli("resume", run.path, "batch.min=1", "batch.size=2")
    status = run.finish("completed")
    assert batches(status)[-1] == (2, 4)
    assert (run.path / "steps").read_text().split() == [*"111333"]
    assert "is completed" in user.cli("resume", run.path, expect=2).stderr


def test_it_stops_after_retries_that_get_no_further(user):
    recovery = {"on_hang": "restart", "max_retries": 2}
    run = user.submit(local=True, command=program("beating", "--hang-at 3"), recovery=recovery, watchdog=QUICK)
    status = run.finish("failed")
    assert [attempt["action"] for attempt in status["attempts"]] == ["restart", "restart", "stop"]
    assert "max_retries" in status["reason"]


def test_a_program_that_cannot_accumulate_changes_its_effective_batch_aloud(user):
    command = program("beating", "--steps 6 --hang-at 3 --fits 4") + "; echo {batch_size}"
    job = user.job_file(command=command, batch={"size": 8}, watchdog=QUICK)
    assert "effective batch" in user.cli("submit", job, "--dry-run").stderr
    run = user.submit(local=True, command=command, batch={"size": 8}, watchdog=QUICK)
    status = run.finish("completed")
    assert batches(status) == [(8, 1), (4, 1)]
    assert status["effective_batch_changed"]
    assert "effective batch changed" in run.explain()


@pytest.mark.parametrize("change", ["batch.accumulation=2", "resources.tasks_per_node=2"])
def test_a_resume_that_changes_the_effective_batch_says_so(user, change):
    run = user.submit(local=True, command="test {attempt} = 2", batch={"size": 8})
    assert not run.finish("failed")["effective_batch_changed"]
    assert "effective batch differs" in user.cli("resume", run.path, change).stderr
    assert run.finish("completed")["effective_batch_changed"]


def test_a_program_that_ignores_sigterm_and_leaves_grandchildren(user):
    command = program("beating", "--steps 6 --hang-at 3 --fits 4 --stubborn")
    run = user.submit(local=True, command=command, batch={"size": 8}, watchdog=QUICK)
    assert story(run.finish("completed")) == [HANG, DONE]


def test_a_finished_program_that_waits_for_a_deaf_child_is_complete(user):
    code = """
import multiprocessing, signal, time, clusterrun
signal.signal(signal.SIGTERM, signal.SIG_IGN)
multiprocessing.get_context("fork").Process(target=time.sleep, args=(10_000,), daemon=True).start()
clusterrun.beat()
"""
    run = user.submit(local=True, command=["python", "-c", code], watchdog={"pause_timeout": "1s"})
    status = run.finish("completed")
    assert story(status) == [DONE]
    assert "child processes" in status["attempts"][0]["notes"][0]


def test_via_none_reports_and_leaves_the_program_alone(user):
    run = user.submit(local=True, command=program("beating", "--hang-at 3"), recovery={"via": "none"}, watchdog=QUICK)
    until(lambda: run.journal().attempts and run.journal().attempts[0].diagnosis)
    tick = run.ranks()[0].tick
    until(lambda: run.ranks()[0].tick > tick + 12)
    status = run.status()
    assert (status["state"], story(status)) == ("running", [("hang", [0], None)])
    assert run.ranks()[0].exit_code is None
    user.cli("cancel", run.path)
    run.finish("cancelled")


def test_explain_on_a_run_that_hangs_right_now(user):
    run = user.submit(local=True, command=program("beating", "--hang-at 3"), watchdog={"step_timeout": "1h"})
    explanation = until(lambda: "If this is a hang" in (text := " ".join(run.explain().split())) and text)
    assert "beating.py" in explanation
    assert "step_timeout" in explanation
    user.cli("cancel", run.path)
    run.finish("cancelled")


def test_a_job_whose_first_process_is_killed_leaves_no_program_and_a_run_that_resumes(user):
    run = user.submit(local=True, command=program("beating"))
    run.await_steps()
    run.supervisor().parent().kill()
    assert "supervisor died" in run.finish("failed")["reason"]
    (user.folder / "finish").touch()
    user.cli("resume", run.path, "--wait")
    assert story(run.finish("completed"))[-1] == DONE


def test_a_killed_worker_takes_its_program_along_and_the_run_goes_on(user):
    run = user.submit(local=True, command=program("beating", "--stubborn"), resources={"tasks_per_node": 2})
    until(lambda: [rank.started for rank in run.ranks()] == [True, True])
    (worker,) = [p for p in run.processes() if p.environ().get("SUBMITIT_LOCAL_GLOBALID") == "1"]
    worker.send_signal(signal.SIGKILL)
    run.await_steps(attempt=2)
    assert not [p for p in run.processes() if p.environ().get("CLUSTERRUN_ATTEMPT") == "1"]
    (user.folder / "finish").touch()
    assert story(run.finish("completed")) == [("killed", [1], "restart"), DONE]


def test_each_rank_gets_torchruns_environment_and_runs_get_their_own_ports(user):
    job = {
        "command": program("beating"),
        "setup": ["FROM_SETUP='a b'"],
        "env": {"TAG": "{attempt}-{node_rank}-$HOME"},
        "resources": {"nodes": 2, "tasks_per_node": 2},
        "batch": {"size": 6, "accumulation": 2},
    }
    first, second = user.submit(local=True, **job), user.submit(local=True, command=program("beating"))
    expected = {
        **{"RANK": "3", "LOCAL_RANK": "1", "GROUP_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"},
        **{"CLUSTERRUN_RUN_DIR": str(first.path), "CLUSTERRUN_ATTEMPT": "1", "MASTER_ADDR": "127.0.0.1"},
        **{"CLUSTERRUN_BATCH_SIZE": "6", "CLUSTERRUN_ACCUMULATION": "2", "FROM_SETUP": "a b", "TAG": "1-1-$HOME"},
    }
    env = environment(first, rank=3)
    assert {name: env[name] for name in expected} == expected
    assert env["TORCHELASTIC_RUN_ID"]
    assert env["MASTER_PORT"] == environment(first)["MASTER_PORT"] != environment(second)["MASTER_PORT"]
    assert "CLUSTERRUN_BATCH_SIZE" not in environment(second)
    (user.folder / "finish").touch()
    first.finish("completed")
    second.finish("completed")


def test_a_self_launching_program_gets_no_rank(user):
    run = user.submit(local=True, command="env", launch="self", resources={"nodes": 2, "tasks_per_node": 4})
    run.finish("completed")
    env = dict(line.partition("=")[::2] for line in run.log(rank=1).splitlines())
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"} & set(env)
    assert (env["PET_NNODES"], env["PET_NODE_RANK"], env["SLURM_JOB_NAME"]) == ("2", "1", "bash")
    assert env["PET_MASTER_PORT"] == env["MASTER_PORT"]


def test_the_users_modules_do_not_shadow_ours(user):
    (user.folder / "psutil.py").write_text("raise SystemExit('the wrong psutil')")
    run = user.submit(local=True, command="echo $PYTHONPATH", setup=["export PYTHONPATH=$PWD"])
    run.finish("completed")
    assert run.log().strip().endswith(f":{user.folder}")


def test_a_failing_setup_line_is_named(user):
    run = user.submit(local=True, command="true", setup=["source /no/such/activate"])
    assert "/no/such/activate" in run.finish("failed")["reason"]


def test_a_command_that_does_not_exist_stops_at_once(user):
    run = user.submit(local=True, command=["no-such-program"])
    assert story(run.finish("failed")) == [("error", [0], "stop")]
    assert "no-such-program" in run.explain()


def test_a_run_directory_is_private_and_never_reused(user):
    run = user.submit("--run-dir", "a run é", local=True, command="true")
    run.finish("completed")
    assert run.path.stat().st_mode & 0o077 == 0
    journal = run.dir.journal.read_bytes()
    assert "already holds a run" in user.cli("submit", "job.yaml", "--local", "--run-dir", run.path, expect=2).stderr
    assert run.dir.journal.read_bytes() == journal


def test_clean_up_spares_a_process_of_another_run(user):
    with subprocess.Popen(["sleep", "1000"], env={"CLUSTERRUN_CHANNEL": "/dev/shm/clusterrun-0-1-a-0/task-0"}) as other:
        command = program("beating", "--steps 6 --hang-at 3 --fits 4")
        user.submit(local=True, command=command, batch={"size": 8}, watchdog=QUICK).finish("completed")
        assert other.poll() is None
        other.kill()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_program_that_fills_the_runs_own_disk_is_stopped_and_explained(user, small_disk):
    run = user.submit("--run-dir", small_disk / "run", local=True, command="cat /dev/zero > {run_dir}/checkpoint")
    (attempt,) = run.finish("failed")["attempts"]
    assert (attempt["cause"], attempt["action"]) == ("storage", "stop")
    assert "No space left on device" in " ".join(attempt["evidence"])
