"""The rescue and the cutting on CUDA, for each framework. These skip without a GPU."""

import pytest
import torch

from tests.frameworks import toys
from tests.support.user import DONE, story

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
