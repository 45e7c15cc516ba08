"""What a stack says that a rank is doing."""

import pytest

from clusterrun.probe.stacks.activity import BUFFER_SYNC, GRADIENT_SYNC, Activity, classify

MAIN = ("train.py", 1, "main")
FORWARD = ("torch/nn/modules/module.py", 1, "_call_impl")
BACKWARD = ("torch/autograd/__init__.py", 1, "backward")
OPTIMIZER = ("torch/optim/optimizer.py", 1, "wrapper")
LOADER = ("torch/utils/data/dataloader.py", 1, "__next__")
ALL_REDUCE = ("torch/distributed/distributed_c10d.py", 1, "all_reduce")

STACKS = {  # innermost first
    "a plain step": ([OPTIMIZER, MAIN], (Activity.OPTIMIZER, "")),
    "backward inside the optimizer's closure": ([BACKWARD, MAIN, OPTIMIZER], (Activity.BACKWARD, GRADIENT_SYNC)),
    "a custom backward is waiting for nobody": ([MAIN, BACKWARD], (Activity.BACKWARD, "")),
    "a transform in the loader is no step": ([FORWARD, LOADER, MAIN], (Activity.DATA, "")),
    "DDP's buffers": ([("torch/nn/parallel/distributed.py", 1, "_sync"), FORWARD], (Activity.FORWARD, BUFFER_SYNC)),
    "a collective inside a model": ([ALL_REDUCE, FORWARD], (Activity.FORWARD, "all_reduce")),
    "a collective between steps": ([ALL_REDUCE, MAIN], (Activity.COLLECTIVE, "all_reduce")),
    "a recompile": ([("torch/_dynamo/convert_frame.py", 1, "_compile"), FORWARD], (Activity.COMPILE, "")),
    "importing the compiler": ([("torch/_dynamo/convert_frame.py", 1, "<module>"), MAIN], (Activity.OTHER, "")),
    "importing the collectives": ([ALL_REDUCE, (ALL_REDUCE[0], 1, "<module>"), MAIN], (Activity.OTHER, "")),
    "importing DDP": ([("torch/nn/parallel/distributed.py", 1, "<module>"), MAIN], (Activity.OTHER, "")),
    "importing the loader": ([(LOADER[0], 1, "<module>"), MAIN], (Activity.OTHER, "")),
}


@pytest.mark.parametrize("rule", STACKS)
def test_classify(rule):
    stack, expected = STACKS[rule]
    assert classify(stack) == expected
