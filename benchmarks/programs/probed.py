"""Takes the probe's hooks out for every other step, which shows microseconds that two separate runs would drown.

probed.py REPEATS LAYERS...
"""

import itertools
import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks as optimizer_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks_before_step
from torch.utils.data.dataloader import _BaseDataLoaderIter

SECONDS_A_REPEAT = 1.5
PACED_SECONDS = 0.01
STEPS_A_BLOCK = 20
BLOCKS_A_REPEAT = 12
WRAPPED = (
    (torch.autograd, "backward"),
    (_BaseDataLoaderIter, "__next__"),
    (_BaseDataLoaderIter, "_next_index"),
    (torch.optim.Optimizer, "zero_grad"),
)
WRAPPERS = [getattr(owner, name) for owner, name in WRAPPED]
HOOKED = WRAPPERS, dict(optimizer_hooks), dict(hooks_before_step)
BARE = [wrapper.__wrapped__ for wrapper in WRAPPERS], {}, {}


def stepper(layers: int, idle_weights: int = 0) -> Callable[[], None]:
    """The `idle_weights` take no time to train, but the probe reads them."""
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers)))
    optimizer = torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(idle_weights))], lr=0.0)
    batches = iter(torch.utils.data.DataLoader([torch.zeros(2)], sampler=itertools.repeat(0)))

    def step() -> None:
        model(next(batches)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def set_hooks(hooked: bool) -> None:
    functions, hooks, before_step = HOOKED if hooked else BARE
    for (owner, name), function in zip(WRAPPED, functions, strict=True):
        setattr(owner, name, function)
    optimizer_hooks.clear()
    optimizer_hooks.update(hooks)
    hooks_before_step.clear()
    hooks_before_step.update(before_step)


def timed(step: Callable[[], None], hooked: bool) -> float:
    set_hooks(hooked)
    step()  # replacing a method empties Python's caches
    began = time.thread_time()
    step()
    return time.thread_time() - began


def calls_into_the_probe(step: Callable[[], None]) -> int:
    """In one step, on the training thread. Unlike a time, a count has no noise."""
    files = []
    timed(step, hooked=True)
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
    step()
    sys.setprofile(None)
    return sum("/probe/" in file for file in files)


def repeat(step: Callable[[], None]) -> dict[str, float]:
    began, others_before = time.monotonic(), time.process_time() - time.thread_time()
    differences = []
    while time.monotonic() - began < SECONDS_A_REPEAT:
        # In random order, or a cost that comes every few steps might always fall on one side.
        seconds = {hooked: timed(step, hooked) for hooked in random.sample([True, False], 2)}
        differences.append(seconds[True] - seconds[False])
    sampler_seconds = time.process_time() - time.thread_time() - others_before  # the only other thread
    return {
        "step_us": (median(differences) + sampler_seconds / (4 * len(differences))) * 1e6,
        "hooks_us": median(differences) * 1e6,
        "calls": calls_into_the_probe(step),
        "sampler_percent": 100 * sampler_seconds / (time.monotonic() - began),
    }


def spin(seconds: float) -> None:
    """Wait without the GIL and without leaving the core, as CUDA does by default."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        Path.cwd()  # a short call that gives up the GIL


def paced_block(step: Callable[[], None], wait: Callable[[float], None], hooked: bool) -> float:
    """The processor time of steps that each `wait` out the rest of 10 ms. The waiting is not counted."""
    set_hooks(hooked)
    seconds = 0.0
    for _ in range(STEPS_A_BLOCK):
        end, began = time.monotonic() + PACED_SECONDS, time.thread_time()
        step()
        seconds += time.thread_time() - began
        wait(max(0, end - time.monotonic()))
    return seconds


def percent_of_a_paced_step(step: Callable[[], None], wait: Callable[[float], None]) -> float:
    """From totals, since a median would leave out what only some steps pay: the reading of all the weights."""
    began, others_before = time.monotonic(), time.process_time() - time.thread_time()
    hook_seconds = 0.0
    for _ in range(BLOCKS_A_REPEAT):
        seconds = {hooked: paced_block(step, wait, hooked) for hooked in random.sample([True, False], 2)}
        hook_seconds += seconds[True] - seconds[False]
    sampler_seconds = time.process_time() - time.thread_time() - others_before
    hooked_seconds = BLOCKS_A_REPEAT * STEPS_A_BLOCK * PACED_SECONDS
    return 100 * (hook_seconds / hooked_seconds + sampler_seconds / (time.monotonic() - began))


repeats, *depths = map(int, sys.argv[1:])
by_depth = {layers: [repeat(step) for step in [stepper(layers)] * repeats] for layers in depths}
paced = {
    name: [percent_of_a_paced_step(step, wait) for step in [stepper(2, idle_weights=1_000_000)] * repeats]
    for name, wait in {"the core stays busy": spin, "the core sleeps": time.sleep}.items()
}
Path("probe.json").write_text(json.dumps({"by_depth": by_depth, "paced_percent": paced}))
