"""The rescue, the cutting and the shipped jobs on CUDA. These skip without a GPU."""

import json
from pathlib import Path

import pytest
import torch

from tests.frameworks import shipped, toys
from tests.support.user import DONE, Run, story

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a GPU"),
    pytest.mark.timeout(1200),
]


@pytest.mark.parametrize("framework", toys.FRAMEWORKS)
def test_a_real_oom_and_a_blocked_stream_cost_no_step(user, framework):
    faults = ["swallowed OOM", "last", 2], ["raised OOM", "validation", 1], ["blocked stream", "first", 6]
    job = {"watchdog": {"step_timeout": "10s"}, "recovery": {"on_hang": "restart"}}
    run, toy = toys.submit(user, framework, *faults, ranks=1, job=job, device="cuda")
    status = run.finish("completed")

    assert story(status) == [*[("out_of_memory", [0], "shrink")] * 2, ("hang", [0], "restart"), DONE]
    assert toy.redone() == [0, 0, 0]
    toy.assert_ends_like(toys.plain_run(user, framework, 1, device="cuda"))


ONE_GPU = "resources.gpus_per_node=1", "resources.tasks_per_node=1"
FOR_A_GPU = {"lightning": [], "speechbrain": ["vars.backend=nccl"], "huggingface": ["vars.use_cpu=false"]}


@pytest.mark.parametrize("name", FOR_A_GPU)
def test_a_shipped_framework_job_survives_a_silent_oom(user, name):
    job_file = shipped.copy_job(user, name) / "job.yaml"
    run = shipped.submit(user, job_file, *ONE_GPU, *FOR_A_GPU[name], staged={1: ["oom", 12]})
    status = run.finish("completed")

    assert story(status) == [("out_of_memory", [0], "shrink"), DONE]
    assert (shipped.first_step(run, 2), shipped.largest_batch(run, 2)) == (13, 8)
    assert any(point.gpu_memory_bytes for point in run.history())


@pytest.mark.parametrize("name", ["m5", "transducer", "separation"])
def test_a_shipped_loop_job_trains(user, name):
    done = user.cli("submit", shipped.copy_job(user, name) / "job.yaml", *ONE_GPU, "--local", "--json")
    run = Run(user, Path(json.loads(done.stdout)["run_dir"]))
    user.runs.append(run)

    assert story(run.finish("completed")) == [DONE]
    assert "on cuda" in run.log()
    print(run.log())  # the scores, for `pytest -rP`
