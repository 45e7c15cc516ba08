"""Jobs in a real container, on the test cluster."""

import shutil
from pathlib import Path

import pytest

from tests.support.user import DONE, story
from tests.support.waiting import until

PROJECT = Path(__file__).with_name("project")
# Only the first allocation is to run out, however busy the machine is.
LONGER_THE_SECOND_TIME = 'if [ -e steps.txt ]; then scontrol update JobId="$SLURM_JOB_ID" TimeLimit=10; fi'


@pytest.mark.long
def test_a_hydra_and_lightning_project_survives_a_time_limit_and_a_silent_oom(container, slurm, user):
    shutil.copytree(PROJECT, user.folder, dirs_exist_ok=True)
    run = user.submit(
        command="python train.py +nodes=2 hydra.job.chdir=true",
        container=container,
        setup=[LONGER_THE_SECOND_TIME],
        resources={"nodes": 2, "memory": "4G", "time": "1m"},
        recovery={"via": "resubmit"},
    )
    status = run.finish("completed")

    assert story(status) == [("time_limit", [], "restart"), ("out_of_memory", [1], "shrink"), DONE]
    assert [attempt["started_over"] for attempt in status["attempts"][1:]] == [False, False]
    assert (status["parts"], status["effective_batch_changed"]) == (2, False)
    assert (user.folder / "steps.txt").read_text().split() == [str(step) for step in range(1, 301)]
    assert run.shows("in swallow_an_oom", "explain")


# `uname` has not been read from the image before, so it runs only while the image is still served.
SAVES_ON_SIGTERM = """
trap 'trap "" TERM; touch signalled; until [ -e go ]; do sleep 0.1; done; uname > saved; exit 1' TERM
touch began
until [ -e saved ]; do sleep 0.1; done
"""


def test_a_preempted_program_still_has_its_image_while_it_saves(container, slurm, user):
    """SLURM sends SIGCONT and SIGTERM to every process of the job, the image's servers included."""
    run = user.submit(command=SAVES_ON_SIGTERM, container=container, resources={"partition": "low"})
    until((user.folder / "began").exists)
    urgent = slurm.run("sbatch", "--parsable", "-N3", "--exclusive", "-phigh", "-o/dev/null", "--wrap=sleep 999")
    until((user.folder / "signalled").exists)
    until(lambda: run.journal().attempts[0].diagnosis)
    (user.folder / "go").touch()
    until(lambda: run.journal().attempts[0].decision)
    assert (user.folder / "saved").read_text() == "Linux\n", run.log()

    slurm.run("scancel", urgent)
    assert story(run.finish("completed")) == [("preempted", [], "restart"), DONE]


def test_setup_and_stage_run_on_the_host_and_before_and_after_in_the_container(
    container, slurm, user, tmp_path_factory
):
    where = 'echo "${OF_THE_IMAGE-host} $CUDA_VISIBLE_DEVICES"'
    run = user.submit(
        container=container | {"image": "$LOCAL_SCRATCH/" + Path(container["image"]).name},
        setup=[
            f"{where} > setup.txt",
            f"LOCAL_SCRATCH={tmp_path_factory.mktemp('disk')}",
            f"cp {container['image']} $LOCAL_SCRATCH",
        ],
        stage=[f"{where} > $LOCAL_SCRATCH/stage.txt"],
        before=[f"{where} > before.txt", 'echo "$PATH" > {run_dir}/path.txt', "sleep 999 &"],
        command="cat $LOCAL_SCRATCH/stage.txt > stage.txt",
        after=[f"{where} > after.txt", "exit 3"],
        env={"PATH": "/usr/bin"},
        resources={"gpus_per_node": 1},
    )
    status = run.finish("failed")

    seen = {name: (user.folder / f"{name}.txt").read_text().strip() for name in ("setup", "stage", "before", "after")}
    assert seen == {"setup": "host 0", "stage": "host 0", "before": "the image's 0", "after": "the image's 0"}
    assert (run.path / "path.txt").read_text().startswith("/usr/bin:/opt/python/bin:")
    assert "an `after` line failed with status 3" in status["reason"]
