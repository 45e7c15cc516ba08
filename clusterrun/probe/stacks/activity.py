"""What a stack says that a rank is doing. Pure: the probe and the worker both use it."""

from __future__ import annotations

import enum
import functools
from typing import Sequence

from .frames import Frame


class Activity(str, enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    STEP = "step"  # the program said so, and is in none of the three above
    COLLECTIVE = "collective"
    DATA = "data"
    COMPILE = "compile"
    OTHER = "other"
    EXITING = "exiting"
    # Only the worker can tell these.
    STOPPED = "stopped"
    EXITED = "exited"
    UNSEEN = "unseen"


IN_STEP = frozenset({Activity.FORWARD, Activity.BACKWARD, Activity.OPTIMIZER, Activity.STEP})

GRADIENT_SYNC = "DDP's gradient all-reduce"
BUFFER_SYNC = "DDP's broadcast"
DEVICE_SYNC = "a CUDA synchronisation"
ASYNC_WAIT = "an asynchronous collective"

MODULE_FILE = "torch/nn/modules/module.py"
AUTOGRAD_FILES = ("torch/autograd/__init__.py", "torch/autograd/graph.py")
_COLLECTIVE_FILES = ("torch/distributed/distributed_c10d.py", "torch/distributed/_functional_collectives.py")
_DDP_FILES = ("torch/nn/parallel/distributed.py", "torch/distributed/utils.py")
_COMPILER_FILES = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/async_compile.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/compiler.py",
    "numba/core/compiler.py",
)
_WAIT_FILE = "/probe/peers/groups.py"
_PICKLING = ("_object_to_tensor", "_tensor_to_object")  # a collective of objects does this on its own rank
_LOADER_FILE = "torch/utils/data/dataloader.py"
_TELLING_FILES = (*_COLLECTIVE_FILES, *_DDP_FILES, *_COMPILER_FILES, _LOADER_FILE)
_EXITS = (("multiprocessing/util.py", "_exit_function"), ("threading.py", "_shutdown"))


def classify(stack: Sequence[Frame]) -> tuple[Activity, str]:
    """The activity of a stack (innermost frame first), and the call in which it waits for its peers, if any."""
    found = Activity.OTHER
    collective = ""
    stack = _outside_imports(stack)
    for file, _, function in stack:
        shown = _shown_by(file, function)
        if shown is None:
            continue
        if shown is Activity.COMPILE:
            return Activity.COMPILE, ""
        if shown is Activity.COLLECTIVE:
            # The outermost wins: it is the one that the program called.
            collective = ASYNC_WAIT if file.endswith(_WAIT_FILE) else function
        elif shown is not Activity.OPTIMIZER or found is Activity.OTHER:
            found = shown  # Lightning runs the whole step inside the optimizer's, as a closure
    if collective and any(function in _PICKLING for _, _, function in stack):
        return found, ""
    if not collective and stack:
        if stack[0][0].endswith(_DDP_FILES):
            collective = BUFFER_SYNC
        elif found is Activity.BACKWARD and stack[0][0].endswith(AUTOGRAD_FILES):
            # From Python, computing gradients and waiting for the others' look the same.
            collective = GRADIENT_SYNC
    if collective and found is Activity.OTHER:
        found = Activity.COLLECTIVE
    return found, collective


@functools.lru_cache(maxsize=4096)  # the sampler meets the same frames again and again
def _shown_by(file: str, function: str) -> Activity | None:
    """What one frame says."""
    if file.endswith(_COMPILER_FILES):
        return Activity.COMPILE
    if file.endswith(_COLLECTIVE_FILES) or (file.endswith(_WAIT_FILE) and function == "wait"):
        return Activity.COLLECTIVE
    if file.endswith(_LOADER_FILE):
        return Activity.DATA
    if file.endswith(AUTOGRAD_FILES) and function in ("backward", "grad"):
        return Activity.BACKWARD
    if file.endswith("torch/optim/optimizer.py") and function == "wrapper":
        return Activity.OPTIMIZER
    if file.endswith(MODULE_FILE) and function == "_call_impl":
        return Activity.FORWARD
    if any(function == name and file.endswith(place) for place, name in _EXITS):
        return Activity.EXITING
    return None


def _outside_imports(stack: Sequence[Frame]) -> Sequence[Frame]:
    """`stack` without the frames of an import of a file in `_TELLING_FILES`: importing it is not using it."""
    imports = [n for n, (file, _, name) in enumerate(stack) if name == "<module>" and file.endswith(_TELLING_FILES)]
    return stack[imports[-1] + 1 :] if imports else stack
