"""The training loop, checkpoints and samplers. The only code that imports torch.

`loop.py` and `step.py` are the loop that a program writes against. They draw on `data/` for the samples of each step,
`ddp/` for what the ranks do together, and `checkpoint/` for saving. `lightning.py`, `huggingface.py` and
`speechbrain.py` serve programs whose framework owns the loop, through `probe/frameworks/`. All of it speaks to the
watchdog only through `probe/program.py`.
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "clusterrun.training needs torch, which this environment lacks. "
        "Install clusterrun in the environment that you train in, and run the program there",
        name="torch",
    ) from None

from clusterrun.training.checkpoint.folder import CheckpointError
from clusterrun.training.loop import Loop
from clusterrun.training.samplers import EvaluationSampler, TrainingSampler
from clusterrun.training.step import Step, UnfinishedStep

__all__ = ["CheckpointError", "EvaluationSampler", "Loop", "Step", "TrainingSampler", "UnfinishedStep"]
