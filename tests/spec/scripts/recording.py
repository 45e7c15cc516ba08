"""Stands in for any program of a script: it notes how it was started, in starts.jsonl beside itself."""

import json
import os
import sys
from pathlib import Path

program = Path(__file__).resolve()
start = {"program": program.name, "arguments": sys.argv[1:], "folder": str(Path.cwd()), "seen": os.getenv("SEEN")}
if "--devices" in sys.argv:
    start["devices"] = os.getenv("CUDA_VISIBLE_DEVICES")
if "--rank" in sys.argv:
    start["rank"] = os.getenv("RANK")
with program.with_name("starts.jsonl").open("a") as record:
    record.write(json.dumps(start) + "\n")
sys.exit(1 if "--fail" in sys.argv else 0)
