"""Writes its arguments and variables to `told-RANK.json`, then makes steps until `finish` exists."""

import json
import os
import sys
import time
from pathlib import Path

import clusterrun

VARIABLES = """
    RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE FROM_JOB FROM_SETUP FROM_SITE
    CLUSTERRUN_RUN_DIR CLUSTERRUN_ATTEMPT CLUSTERRUN_BATCH_SIZE CLUSTERRUN_ACCUMULATION CLUSTERRUN_BATCH_SCOPE
    CLUSTERRUN_CHECKPOINT_DIR CLUSTERRUN_CHECKPOINT_EVERY_STEPS CLUSTERRUN_CHECKPOINT_KEEP
""".split()  # noqa: SIM905

told = {
    "arguments": sys.argv[1:],
    "variables": {name: os.environ.get(name) for name in VARIABLES},
    "has_rendezvous": "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ,
    "staged": Path("staged").exists(),
}
Path(f"told-{os.environ['RANK']}.json").write_text(json.dumps(told))
step = 0
while not Path("finish").exists():
    step += 1
    clusterrun.beat(step)
    with clusterrun.phase("resting", timeout="1h"):
        time.sleep(0.05)
