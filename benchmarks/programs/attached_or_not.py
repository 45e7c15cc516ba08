"""Makes many short fits of one M5, attached and not by turns, so that both meet the same machine."""

import json
import os
import statistics
from pathlib import Path

from m5_fits import milliseconds_a_step

PAIRS = 16


def milliseconds_with(attach: str) -> float:
    os.environ["CLUSTERRUN_ATTACH"] = attach
    return milliseconds_a_step()


milliseconds_with("auto")
pairs = []
for number in range(PAIRS):
    order = ("none", "auto") if number % 2 else ("auto", "none")
    pairs.append({attach: milliseconds_with(attach) for attach in order})
if os.environ["RANK"] == "0":
    ratio = statistics.median(pair["auto"] / pair["none"] for pair in pairs)
    result = {"none": statistics.median(pair["none"] for pair in pairs), "ratio": ratio}
    Path("milliseconds.json").write_text(json.dumps(result))
