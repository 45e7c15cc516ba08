"""`clusterrun run` inside the user's own sbatch script or salloc, on real SLURM."""

import json
import signal
import subprocess

import psutil
import pytest

from tests.support.cluster import SCRIPT
from tests.support.own_script import runs_of, script
from tests.support.user import DONE, program, story
from tests.support.waiting import until

STEADY = program("beating")  # until the file `finish` exists
HANGS = program("beating", "--steps 6 --hang-at 3 --fits 4")
REPORT = 'echo "the next line, after status $?"'
TIME_LIMIT = ("time_limit", [], "restart")


def finish(user):
    (user.folder / "finish").touch()


def environments(output):
    """beating.py's first line is its environment."""
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def test_a_hang_is_recovered_in_the_allocation_and_the_output_is_passed_on(slurm, user):
    line = f"clusterrun run batch.size=8 watchdog.step_timeout=1s -- {HANGS}"
    own = script(slurm, user, "export MINE='a b'", line, REPORT, directives="--nodes=2 --ntasks-per-node=2")
    own.submit()
    own.await_end()
    (run,) = own.runs()
    status = run.finish("completed")

    assert [(cause, action) for cause, _, action in story(status)] == [("hang", "shrink"), (None, None)]
    assert (slurm.all_jobs(), slurm.job(1, "RestartCnt"), slurm.job(1, "State")) == (["1"], "0", "COMPLETED")
    seen = [(env["CLUSTERRUN_BATCH_SIZE"], env["RANK"], env["MINE"]) for env in environments(own.output())]
    assert sorted(seen) == [(size, rank, "a b") for size in "48" for rank in "0123"]
    assert own.output().endswith("the next line, after status 0\n")
    assert status["id"] in user.cli("status").stdout and run.shows("hang", "report")


def test_a_script_for_torchrun_gets_a_rank_for_each_gpu_with_a_share_of_the_cpus(slurm, user):
    directives = "--nodes=2 --ntasks-per-node=1 --gres=gpu:2 --cpus-per-task=6"
    own = script(slurm, user, f"clusterrun run -- {STEADY} --steps 1", directives=directives)
    own.submit()
    own.await_end()

    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES"
    seen = sorted(tuple(env[name] for name in names) for env in environments(own.output()))
    assert seen == [(str(rank), str(rank % 2), "4", "3", "0,1") for rank in range(4)]
    assert "pass launch=self" in " ".join(own.output().split())


def test_a_job_with_a_gpu_for_each_task(slurm, user):
    directives = "--nodes=2 --ntasks-per-node=2 --gpus-per-task=1"
    own = script(slurm, user, f"clusterrun run -- {STEADY} --steps 1", directives=directives)
    own.submit()
    own.await_end()
    assert own.runs()[0].journal().gpus == 4, own.output()
    assert sorted(env["RANK"] for env in environments(own.output())) == list("0123"), own.output()


TELLS_ITS_GPUS = "sh -c 'echo $SLURM_PROCID=$CUDA_VISIBLE_DEVICES >> seen-$0'"


@pytest.mark.parametrize(
    "directives",
    [
        "--nodes=2 --gpus=8 --ntasks-per-node=4",
        "--nodes=1 --gpus=4 --ntasks-per-gpu=1",
        "--nodes=2 --gpus-per-node=4 --ntasks-per-node=4 --gpu-bind=map_gpu:3,2,1,0",
        "--nodes=2 --gpus-per-task=1 --ntasks-per-node=4",
    ],
)
def test_ranks_see_the_gpus_that_they_would_under_srun_and_a_phase_all_of_its_nodes(slurm, user, directives):
    after = "'after=[echo $CUDA_VISIBLE_DEVICES > seen-after]'"
    lines = f"srun {TELLS_ITS_GPUS} srun", f"clusterrun run {after} -- {TELLS_ITS_GPUS} run"
    own = script(slurm, user, *lines, directives=directives)
    own.submit()
    own.await_end()
    own.runs()[0].finish("completed")
    seen = {who: sorted((user.folder / f"seen-{who}").read_text().split()) for who in ("srun", "run", "after")}
    assert (seen["run"], seen["after"]) == (seen["srun"], ["0,1,2,3"])


def test_from_a_login_nodes_salloc_the_ranks_get_the_gpus_of_whole_nodes(slurm, user):
    salloc = ["bash", SCRIPT, "exec", slurm.folder, "salloc", "--nodes=2", "--exclusive"]
    subprocess.run([*salloc, "bash", "-c", f"clusterrun run -- {TELLS_ITS_GPUS} run"], cwd=user.folder, check=True)
    assert sorted((user.folder / "seen-run").read_text().split()) == [f"{rank}=0,1,2,3" for rank in range(8)]
    assert "begins network" not in runs_of(user)[0].dir.node_check_log.read_text()


def test_a_warning_signal_to_the_steps_ends_no_phase(slurm, user):
    own = script(slurm, user, "clusterrun run 'after=[touch began; until test -e finish; do sleep 0.1; done]' -- true")
    own.submit()
    until((user.folder / "began").exists)
    slurm.run("scancel", "--signal=USR1", "1")
    finish(user)
    own.await_end()
    own.runs()[0].finish("completed")


def test_a_requeue_does_not_revive_a_run_that_has_failed(slurm, user):
    own = script(slurm, user, "clusterrun run -- false", REPORT, f"clusterrun run -- {STEADY}")
    own.submit()
    second = own.await_run(2)
    second.await_steps()
    slurm.run("scontrol", "requeue", "1")
    second.await_steps(attempt=2)
    finish(user)
    own.await_end()
    assert len(own.runs()[0].finish("failed")["attempts"]) == 1 and own.output().count("after status 1") == 2


def test_nodes_that_differ_are_refused(slurm, user):
    own = script(slurm, user, "clusterrun run -- true", directives="--nodes=2 --ntasks=3 --gpus-per-task=1")
    own.submit()
    own.await_end()
    assert "nodes have from 1 to 2 GPUs" in own.output() and own.runs() == []


def test_a_program_that_fails_gives_status_1_and_run_dir_takes_it_up_again(slurm, user):
    line = "clusterrun run --run-dir clusterrun-runs/one -- sh -c 'echo my own words >&2; test -e mended'"
    own = script(slurm, user, line, REPORT)
    own.submit()
    own.await_end()
    (run,) = own.runs()
    run.finish("failed")
    assert "my own words" in own.output() and own.output().endswith("after status 1\n")
    assert f"--run-dir {run.path}" in user.cli("resume", run.path, expect=2).stderr

    (user.folder / "mended").touch()
    own.submit()
    own.await_end()
    assert [attempt["slurm_job_id"] for attempt in run.finish("completed")["attempts"]] == ["1", "2"]


def test_with_via_none_a_hang_is_reported_and_left_alone(slurm, user):
    own = script(slurm, user, f"clusterrun run recovery.via=none batch.size=8 watchdog.step_timeout=1s -- {HANGS}")
    own.submit()
    run = own.await_run()
    until(lambda: "Hang" in own.output())
    (attempt,) = run.status()["attempts"]
    assert attempt["ended_at"] is None
    assert any("beating.py" in " ".join(process.cmdline()) for process in run.processes())


@pytest.mark.long
def test_where_it_cannot_be_requeued_the_next_job_goes_on_with_the_same_run(slurm, user):
    own = script(slurm, user, f"clusterrun run -- {STEADY}", REPORT, directives="--time=1 --no-requeue")
    own.submit()
    own.await_end()
    (run,) = own.runs()
    assert story(run.finish("failed")) == [("time_limit", [], "stop")]
    assert "start the same `clusterrun run` in a new job" in own.output() and "after status 1" in own.output()

    finish(user)
    own.submit("--time=5")
    own.await_end()
    assert own.runs() == [run] and story(run.finish("completed"))[1:] == [DONE]

    own.submit()  # nothing is left to go on with
    own.await_end()
    assert len(own.runs()) == 2


@pytest.mark.long
def test_after_that_is_cut_short_goes_on_in_the_next_job_without_training_again(slurm, user):
    line = "clusterrun run 'after=[test -e finish || sleep 1000]' -- echo training"
    own = script(slurm, user, line, directives="--time=1 --no-requeue")
    own.submit()
    own.await_end()
    finish(user)
    own.submit()
    own.await_end()
    (run,) = own.runs()
    assert story(run.finish("completed")) == [DONE]


def test_after_preemption_each_line_of_the_script_finds_its_own_run(slurm, user):
    lines = "clusterrun run -- sh -c 'echo first >> made'", f"clusterrun run -- {STEADY}", "echo last >> made"
    own = script(slurm, user, *lines, directives="--nodes=2 --partition=low")
    own.submit()
    second = own.await_run(2)
    second.await_steps()
    urgent = slurm.run("sbatch", "--parsable", "-p", "high", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 1000")
    until(lambda: slurm.job(urgent, "State") == "RUNNING")
    assert second.status()["state"] == "pending"
    slurm.run("scancel", urgent)
    second.await_steps(attempt=2)
    finish(user)
    own.await_end()

    assert story(second.finish("completed")) == [("preempted", [], "restart"), DONE]
    assert len(own.runs()) == 2
    made = (user.folder / "made").read_text().split()
    # "first" comes from each of two ranks. SLURM 24.11 starts a preempted job once more after it has completed.
    assert made in (["first", "first", "last"], ["first", "first", "last", "last"])


def test_a_requeue_that_the_supervisor_does_not_live_to_see(slurm, user):
    """With cgroups, SLURM kills all that a script has started as soon as the script has ended. Here the test does."""
    own = script(slurm, user, f"clusterrun run -- {STEADY} --steps 99$((SLURM_RESTART_COUNT))999")
    own.submit()
    run = own.await_run()
    run.await_steps()
    command = run.supervisor().parent().parent()
    of_the_script = [command, *command.children(recursive=True)]
    for process in of_the_script:
        process.suspend()
    slurm.run("scontrol", "requeue", "1")
    for process in of_the_script:
        process.kill()
    run.await_steps(attempt=2)
    finish(user)
    own.await_end()

    assert story(run.finish("completed")) == [("requeued", [], "restart"), DONE]
    assert own.runs() == [run] and run.shows("991999", "explain")


def test_scancel_is_final(slurm, user):
    own = script(slurm, user, f"clusterrun run -- {STEADY}", REPORT)
    own.submit()
    run = own.await_run()
    run.await_steps()
    slurm.run("scancel", "1")
    own.await_end()
    assert len(run.finish("cancelled")["attempts"]) == 1
    assert "the next line" not in own.output()

    finish(user)
    own.submit()
    own.await_end()
    assert [each.status()["state"] for each in own.runs()] == ["cancelled", "completed"]


@pytest.mark.parametrize("overrides", ["", "'setup=[touch in-setup, sleep 1000]'"], ids=["training", "in setup"])
def test_cancel_ends_the_run_and_not_the_script(slurm, user, overrides):
    own = script(slurm, user, f"clusterrun run {overrides} -- {STEADY}", REPORT)
    own.submit()
    run = own.await_run()
    until(lambda: run.ranks() or (user.folder / "in-setup").exists())
    user.cli("cancel", run.path)
    own.await_end()
    run.finish("cancelled")
    assert own.output().endswith("the next line, after status 1\n")


def test_each_task_of_an_array_is_a_run_of_its_own(slurm, user):
    own = script(slurm, user, f"clusterrun run recovery.via=requeue -- {STEADY}", directives="--array=1-2")
    own.submit()
    own.await_run(2)
    for run in own.runs():
        run.await_steps()
    runs = {run.status()["slurm_job_id"]: run for run in own.runs()}
    assert json.loads(user.cli("status", "1_2", "--json").stdout)["state"] == "running"
    runs["1_2"].supervisor().kill()  # whose restart goes through the queue; this task has the array's own id
    runs["1_2"].await_steps(attempt=2)
    finish(user)
    own.await_end()
    assert [len(runs[job].finish("completed")["attempts"]) for job in ("1_1", "1_2")] == [1, 2]
    assert [slurm.job(job, "RestartCnt") for job in ("1_1", "1_2")] == ["0", "1"]


def test_in_salloc_ctrl_c_cancels(slurm, user):
    shell = f"clusterrun run -- {STEADY}; {REPORT}"
    argv = ["bash", SCRIPT, "exec", slurm.folder, "salloc", "--nodes=2", "bash", "-c", shell]
    with subprocess.Popen(argv, cwd=user.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as salloc:
        (run,) = until(lambda: runs_of(user))
        run.await_steps()
        assert run.status()["state"] == "running"
        (shell_process,) = psutil.Process(salloc.pid).children()
        shell_process.children()[0].send_signal(signal.SIGINT)
        output = salloc.communicate()[0]
    assert "the next line, after status 130" in output
    assert len(environments(output)) == 2
    run.finish("cancelled")


def test_what_it_cannot_do_is_refused_before_anything_starts(slurm, user):
    refusals = {
        "srun clusterrun run -- true": "Drop the srun",
        "clusterrun run recovery.via=resubmit -- true": "can't submit your own script",
        "clusterrun run recovery.via=requeue -- true": "Add `#SBATCH --requeue`",
        "clusterrun run resources.gpus_per_node=2 -- true": "job 1 has 1",
    }
    own = script(slurm, user, *refusals, directives="--ntasks=2 --nodes=1 --gres=gpu:1 --no-requeue")
    own.submit()
    own.await_end()
    output = " ".join(own.output().split())
    assert [words for words in refusals.values() if words not in output] == []
    assert own.runs() == []


def test_submit_inside_a_job_points_to_run(slurm, user):
    own = script(slurm, user, f"clusterrun submit {user.job_file(command='true')}")
    own.submit()
    own.await_end()
    assert "use `clusterrun run`" in " ".join(own.output().split())
