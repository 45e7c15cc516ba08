"""Keeps the commands that clusterrun calls within reach, in a job whose environment is no longer the submitter's."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from clusterrun.backends.slurm.sbatch_input import TO_REACH_SLURM
from clusterrun.runs.layout import RunDir
from clusterrun.runs.plans import read_environment

_SLURM_COMMANDS = ("srun", "sbatch", "squeue", "scontrol", "scancel", "sinfo")


def restore_commands(run: RunDir) -> None:
    """Put back what `setup` or `--export=NONE` took away: bash, SLURM's commands, and the way to the controller.

    The folders go at the end of PATH, so whatever `setup` chose still comes first.
    """
    submitted = read_environment(run) if run.environment.exists() else {}
    for name in TO_REACH_SLURM:
        if name in submitted:
            os.environ.setdefault(name, submitted[name])
    places = os.pathsep.join(filter(None, [submitted.get("PATH"), os.defpath]))
    for command in ("bash", *(_SLURM_COMMANDS if submitted else ())):
        if not shutil.which(command) and (found := shutil.which(command, path=places)):
            os.environ["PATH"] = os.pathsep.join(filter(None, [os.environ.get("PATH"), str(Path(found).parent)]))
