"""Asks SLURM what the cluster has, and whether it would take a script."""

import os
import re
from collections.abc import Mapping, Sequence

from clusterrun.backends.slurm.commands import run_slurm
from clusterrun.backends.slurm.sbatch_input import exclusion, sbatch_environment
from clusterrun.spec.live_partitions import SINFO_FORMAT, LivePartition, parse_partitions


def live_partitions() -> list[LivePartition]:
    return parse_partitions(
        run_slurm("scontrol", "--all", "--oneliner", "show", "partition"),
        run_slurm("sinfo", "--all", "--exact", "--noheader", f"--format={SINFO_FORMAT}"),
    )


def node_address(node: str) -> str | None:
    """The node's NodeAddr, by which SLURM itself reaches it. None if SLURM gives none."""
    found = re.search(r"(?:^|\s)NodeAddr=([^\s(]\S*)", run_slurm("scontrol", "--oneliner", "show", "node", node))
    return found[1] if found else None


def try_script(script: str, env: Mapping[str, str] = os.environ, exclude: Sequence[str] = ()) -> None:
    """Submits nothing. Raises `Refused`, in SLURM's words, if sbatch would refuse the script."""
    run_slurm("sbatch", "--test-only", *exclusion(script, exclude), stdin=script, env=sbatch_environment(env, script))
