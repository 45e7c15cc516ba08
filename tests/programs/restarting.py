"""An ordinary one-process program that knows nothing of clusterrun. Its options say how it saves, resumes and fails.

It writes `trained.json` at its end: the step that it began from, and how many batches it skipped.
"""

import argparse
import json
import os
import pickle
import random
import signal
import time
from pathlib import Path

import quickly  # noqa: F401
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--format", choices=["torch", "safetensors", "distributed", "own", "none"], default="torch")
parser.add_argument("--resumes", action="store_true")
parser.add_argument("--pretrained", action="store_true")
parser.add_argument("--seed", type=int)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--step-seconds", type=float, default=0.0)
parser.add_argument("--waits-for", type=Path, help="a file, after its first step")
parser.add_argument("--killed-at", type=int, help="in the first attempt")
parser.add_argument("--nan-at", type=int)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--budget", type=int, help="frames in a batch; --batch then does nothing")
parser.add_argument("--fits", type=int, default=10**9, help="samples or frames, from step 13 on")
parser.add_argument("--skips", action="store_true", help="a batch that does not fit")
parser.add_argument("--unused", action="append")
options = parser.parse_args()

LENGTHS = random.Random(0).choices(range(5, 40), k=4000)


def dynamic_batches():
    """Like a bucketing sampler: samples of similar length, as many as fit the budget with their padding."""
    batches = [[]]
    for index in sorted(range(len(LENGTHS)), key=LENGTHS.__getitem__):
        if (len(batches[-1]) + 1) * LENGTHS[index] > options.budget:
            batches.append([])
        batches[-1].append(index)
    random.Random(0).shuffle(batches)
    return batches


def batches():
    clips = [torch.ones(length, 4) for length in LENGTHS]
    sizing = {"batch_sampler": dynamic_batches()} if options.budget else {"batch_size": options.batch}
    loader = torch.utils.data.DataLoader(clips, collate_fn=pad, **sizing)
    while True:
        yield from loader


def pad(clips):
    return nn.utils.rnn.pad_sequence(clips, batch_first=True)


def save(step):
    state = model.state_dict()
    Path("exp").mkdir(exist_ok=True)
    path = Path(f"exp/step-{step}.{options.format}")
    if options.format == "torch":
        torch.save(state, path)
    elif options.format == "safetensors":
        from safetensors.torch import save_file

        save_file(state, path)
    elif options.format == "distributed":
        import torch.distributed.checkpoint as dcp

        dcp.save(state, checkpoint_id=path, no_dist=True)
    elif options.format == "own":
        path.write_bytes(pickle.dumps({name: value.tolist() for name, value in state.items()}))


def load(step):
    path = Path(f"exp/step-{step}.{options.format}")
    if options.format == "torch":
        state = torch.load(path)
    elif options.format == "safetensors":
        from safetensors.torch import load_file

        state = load_file(path)
    elif options.format == "distributed":
        import torch.distributed.checkpoint as dcp

        state = model.state_dict()
        dcp.load(state, checkpoint_id=path, no_dist=True)
    else:
        state = {name: torch.tensor(value) for name, value in pickle.loads(path.read_bytes()).items()}
    model.load_state_dict(state)


def train_on(batch, step):
    size = batch.shape[0] * batch.shape[1] if options.budget else len(batch)
    if size > options.fits and step >= 13:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    loss = model(batch).square().mean()
    (loss * (float("nan") if step == options.nan_at else 1)).backward()


if options.seed is not None:
    torch.manual_seed(options.seed)
model = nn.Linear(4, 2)
if options.pretrained:
    if not Path("pretrained.pt").exists():
        torch.save(model.state_dict(), "pretrained.pt")
    model.load_state_dict(torch.load("pretrained.pt"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
start = 0
if options.resumes:
    start = max((int(path.stem.split("-")[1]) for path in Path("exp").glob("step-*")), default=0)
    if start:
        load(start)

stream = batches()
skipped = 0
for step in range(start + 1, options.steps + 1):
    if step == options.killed_at and os.environ["CLUSTERRUN_ATTEMPT"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(options.accumulate):
        try:
            train_on(next(stream), step)
        except torch.OutOfMemoryError:
            if not options.skips:
                raise
            skipped += 1
    optimizer.step()
    optimizer.zero_grad()
    while options.waits_for and not options.waits_for.exists():
        time.sleep(0.05)
    time.sleep(options.step_seconds)
    if step % options.save_every == 0:
        save(step)
Path("trained.json").write_text(json.dumps({"start": start, "skipped": skipped}))
