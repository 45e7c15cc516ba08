"""Trains until the file `finish` exists, and wastes its time in one way.

idling.py data_wait|straggler|stall|nothing
"""

import os
import sys
import time
from pathlib import Path

import quickly  # noqa: F401
import torch

WHAT = sys.argv[1]
RANK = int(os.environ["RANK"])


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, _):
        time.sleep(0.4 if WHAT == "data_wait" else 0)
        return torch.ones(4)


class Model(torch.nn.Linear):
    def forward(self, batch):
        time.sleep(0.6 if WHAT == "straggler" and RANK == 1 else 0.1)  # as if it waited for its GPU
        return super().forward(batch)


torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for step, batch in enumerate(torch.utils.data.DataLoader(Samples())):
    if Path("finish").exists():
        break
    if WHAT == "stall" and step == 30 and RANK == 0:
        time.sleep(10_000)
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
