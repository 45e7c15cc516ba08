"""Trains one M5 with Loop and one by hand, in turns of a few steps, so that both meet the same machine."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from clusterrun.jobs.m5.train import M5, Clips
from clusterrun.jobs.words import find_words
from clusterrun.training import Loop

STEPS_A_TURN = 5
TURNS = 60

corpus = find_words("bundled")
clips = Clips(corpus.train, corpus.words, training=True)


def by_hand(batch_size: int) -> Iterator[None]:
    model = DistributedDataParallel(M5(len(corpus.words)))
    optimizer = torch.optim.AdamW(model.parameters())
    sampler = DistributedSampler(clips)
    loader = DataLoader(clips, batch_size, sampler=sampler, drop_last=True)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield


def with_loop(loop: Loop) -> Iterator[None]:
    model = loop.ddp(M5(len(corpus.words)))
    optimizer = torch.optim.AdamW(model.parameters())
    loop.track(model=model, optimizer=optimizer)
    for step in loop.steps(clips, epochs=10**6, last="drop"):
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        yield


def take_turns(loops: dict[str, Iterator[None]], turns: int) -> dict[str, float]:
    """The mean milliseconds of a step."""
    seconds = dict.fromkeys(loops, 0.0)
    for name, steps in [*loops.items(), *reversed(loops.items())] * (turns // 2):
        began = time.perf_counter()
        for _ in range(STEPS_A_TURN):
            next(steps)
        seconds[name] += time.perf_counter() - began
    return {name: 1000 * total / (STEPS_A_TURN * turns) for name, total in seconds.items()}


with Loop(batch_size=16) as loop:
    loops = {"Loop": with_loop(loop), "hand-written DDP": by_hand(loop.batch_size)}
    take_turns(loops, 10)  # to warm up
    milliseconds = take_turns(loops, TURNS)
    if loop.rank == 0:
        Path("milliseconds.json").write_text(json.dumps(milliseconds))
