"""Makes a short fit of M5 whenever a file says that its turn has come, and answers with the time of a step."""

import itertools
import os
import time
from pathlib import Path

import torch
from m5_fits import milliseconds_a_step

for turn in itertools.count():
    while not Path(f"turn-{turn}").exists():
        time.sleep(0.05)
    milliseconds = milliseconds_a_step()
    torch.distributed.barrier()
    if os.environ["RANK"] == "0":
        Path("partial").write_text(str(milliseconds))
        Path("partial").replace(f"milliseconds-{turn}")
