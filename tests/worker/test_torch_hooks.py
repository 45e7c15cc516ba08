"""What the probe makes of torch's own calls and errors, in a forked process."""

import contextlib

import pytest
import torch

from clusterrun.probe.agent import shared_agent
from clusterrun.probe.failures import oom
from tests.training.ranks import run

ERRORS = {  # torch's class for it, and whether a smaller batch might help
    "CUDA out of memory. Tried to allocate 32768.00 GiB.": ("OutOfMemoryError", True),
    "CUDA out of memory. Tried to allocate more than 1EB memory.": ("OutOfMemoryError", False),
    "CUDA error: out of memory": ("AcceleratorError", True),
    "CUDA error: misaligned address": ("AcceleratorError", False),
}


@pytest.mark.parametrize("text", ERRORS)
def test_an_error_that_the_program_swallows(tmp_path, text):
    name, expected = ERRORS[text]
    kind = getattr(torch.cuda, name, None) or getattr(torch, name, None) or pytest.skip(f"this torch has no {name}")

    def main():
        shared_agent().open()
        with contextlib.suppress(kind):
            raise kind(text)
        return oom.is_oom(kind(text)), bool(shared_agent().slot.ooms)

    assert run(main, 1, tmp_path) == [(expected, expected)]


def test_the_step_that_only_makes_an_optimizers_state_does_not_end_the_start_up(tmp_path):
    def main():
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        agent, model = shared_agent(), torch.nn.Linear(1, 1)
        agent.open()
        optimizer = torch.optim.AdamW(model.parameters())
        get_optimizer_state_dict(model, optimizer)
        before = agent.slot.steps
        optimizer.step()
        return bool(optimizer.state), before, agent.slot.steps

    assert run(main, 1, tmp_path) == [(True, 0, 1)]
