#!/usr/bin/env python
"""Stands in for torchrun, which takes seconds to import: it starts one node's ranks, and joins them to nothing."""

import argparse
import os
import subprocess
import sys

parser = argparse.ArgumentParser()
parser.add_argument("--nproc-per-node", "--nproc_per_node", type=int, default=1)
parser.add_argument("--nnodes")
parser.add_argument("--master_port")
parser.add_argument("--standalone", action="store_true")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()

for rank in range(options.nproc_per_node):
    subprocess.run([sys.executable, *options.command], env=os.environ | {"LOCAL_RANK": str(rank)}, check=True)
