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
HOOKED = torch.autograd.backward, _BaseDataLoaderIter.__next__, dict(optimizer_hooks), dict(hooks_before_step)
BARE = HOOKED[0].__wrapped__, HOOKED[1].__wrapped__, {}, {}


def stepper(layers: int) -> Callable[[], None]:
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    batches = iter(torch.utils.data.DataLoader([torch.zeros(2)], sampler=itertools.repeat(0)))

    def step() -> None:
        model(next(batches)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def timed(step: Callable[[], None], hooked: bool) -> float:
    torch.autograd.backward, _BaseDataLoaderIter.__next__, hooks, before_step = HOOKED if hooked else BARE
    optimizer_hooks.clear()
    optimizer_hooks.update(hooks)
    hooks_before_step.clear()
    hooks_before_step.update(before_step)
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


repeats, *depths = map(int, sys.argv[1:])
found = {layers: [repeat(step) for step in [stepper(layers)] * repeats] for layers in depths}
Path("probe.json").write_text(json.dumps(found))
