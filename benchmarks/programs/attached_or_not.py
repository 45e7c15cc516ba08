"""Makes many short fits of one M5, attached and not by turns, so that both meet the same machine."""

import json
import os
import statistics
import time
from pathlib import Path

from m5_fits import BATCH, fit

PAIRS = 16
UNTIMED_STEPS = 5  # in which DDP arranges its buckets, and the integration looks at the loss
STEPS_A_FIT = UNTIMED_STEPS + 1 + 320 // BATCH


def milliseconds_with(attach: str) -> float:
    os.environ["CLUSTERRUN_ATTACH"] = attach
    begun_at: list[float] = []
    fit(STEPS_A_FIT, lambda: begun_at.append(time.perf_counter()))
    timed = begun_at[UNTIMED_STEPS:]
    return 1000 * (timed[-1] - timed[0]) / (len(timed) - 1)


milliseconds_with("auto")
pairs = []
for number in range(PAIRS):
    order = ("none", "auto") if number % 2 else ("auto", "none")
    pairs.append({attach: milliseconds_with(attach) for attach in order})
if os.environ["RANK"] == "0":
    ratio = statistics.median(pair["auto"] / pair["none"] for pair in pairs)
    result = {"none": statistics.median(pair["none"] for pair in pairs), "ratio": ratio}
    Path("milliseconds.json").write_text(json.dumps(result))
