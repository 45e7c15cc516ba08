"""Makes one fit of M5 that outlasts its turns. Rank 0 writes down when each step begins.

taking_turns.py FRAMEWORK BATCH SECONDS
"""

import os
import sys
import time
from pathlib import Path

from m5_fits import BATCH, fit

MOST_CLIPS_A_SECOND = 10_000  # several times what a core manages
STEPS = int(sys.argv[3]) * MOST_CLIPS_A_SECOND // BATCH

with Path("steps" if os.environ["RANK"] == "0" else os.devnull).open("w", buffering=1) as steps:
    fit(STEPS, lambda: print(time.monotonic(), file=steps))
