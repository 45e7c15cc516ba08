"""Counts to 12 without torch, and keeps its own place. Files in its folder stage what goes wrong.

At step 3 it hangs while the batch is above 4. At step 6 it raises while `broken` exists, and waits while `hold` does.
"""

import os
import threading
import time
from pathlib import Path

import clusterrun

size = int(os.environ["CLUSTERRUN_BATCH_SIZE"])
place = Path(os.environ["CLUSTERRUN_RUN_DIR"], f"place-{os.environ['RANK']}")
step = int(place.read_text()) if place.exists() else 0
print(f"going on from step {step} at batch {size} x {os.environ['CLUSTERRUN_ACCUMULATION']}")
while step < 12:
    clusterrun.beat(step)
    time.sleep(0.05)
    if step == 3 and size > 4:
        threading.Event().wait()
    if step == 6 and Path("broken").exists():
        raise ValueError("the labels are broken")
    if step == 6 and Path("hold").exists():
        continue
    step += 1
    place.write_text(str(step))
clusterrun.beat(step)
