"""Drafts a cluster file from the live cluster."""

import textwrap
from collections.abc import Sequence
from typing import Any

from clusterrun.spec.live_partitions import LivePartition
from clusterrun.spec.reading.yaml_output import comment, to_yaml

_INTRODUCTION = """\
Drafted by `clusterrun cluster discover`. It works as it is; after an edit, run `clusterrun cluster check`.
SLURM enforces the limits, and this file only guides. Limits that come from a QOS or an account are not in it."""

_SUGGESTIONS = """\
Often added:
runs_dir: /scratch/$USER/clusterrun
usage_dir: /shared/clusterrun-usage
require: [account]
forbid: [qos]
limits: {gpus: 8}
setup: [module load cuda]
policy: {max_attempts: 20, max_idle: 1h}"""


def draft_cluster_file(partitions: Sequence[LivePartition]) -> str:
    # A partition that is DOWN still takes jobs, and runs them when it is up again.
    usable = [each for each in partitions if each.state in ("UP", "DOWN")]
    text = comment(_INTRODUCTION)
    text += "".join(
        comment(f"{each.name} is left out: it is {each.state}.") for each in partitions if each not in usable
    )
    if default := next((each.name for each in usable if each.is_default), None):
        text += to_yaml({"default_partition": default})
    text += "partitions:\n"
    for partition in usable:
        entry: dict[str, Any] = {"limits": partition.limits.model_dump(exclude_none=True)}
        if partition.gpu_types:
            entry["gpu_types"] = list(partition.gpu_types)
        remark = comment(f"SLURM restricts it: {' '.join(partition.restrictions)}") if partition.restrictions else ""
        text += textwrap.indent(remark + to_yaml({partition.name: entry}), "  ")
    return f"{text}\n{comment(_SUGGESTIONS)}"
