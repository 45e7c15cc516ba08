"""Each rank counts the group, and prints what it found. Like nanoGPT, it uses DDP wherever RANK is set."""

import os
import sys

import torch
import torch.distributed as dist

count = torch.ones(1)
if "RANK" in os.environ:
    dist.init_process_group(os.environ.get("BACKEND", "gloo"))
    dist.all_reduce(count)
    dist.destroy_process_group()
sys.stdout.write(f"rank {os.environ.get('RANK')} of {count.item():.0f}\n")  # in one piece: ranks may share the log
